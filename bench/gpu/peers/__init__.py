"""The peers, one stage each. CuPy refuses to capture cuSOLVER's and cuSPARSE's calls."""
