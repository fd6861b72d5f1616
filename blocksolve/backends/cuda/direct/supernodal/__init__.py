"""Meshes and large dense blocks, in panels."""
