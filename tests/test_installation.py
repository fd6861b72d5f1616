"""The wheel holds the whole package, and runs by itself: bare, and from a read-only folder."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import textwrap
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.cuda_host.tools import missing, require_module, require_program
from tests.environment import ROOT, TIMEOUT_SECONDS

BUILD_FILES = ["LICENSE", "README.md", "pyproject.toml", "setup.cfg"]
FIRST_COMMAND = r'```sh\npip install "\.\[(\w+)\]" && python (\S+)'
# It compiles one small kernel, where the main job compiles for many seconds.
SMALL_JOB = textwrap.dedent("""
    import os
    import blocksolve as bs

    assert not os.access(os.path.dirname(bs.__file__), os.W_OK)
    print(2 * bs.CSR(([1.0, 3.0], [0, 1], [0, 1, 2])) @ [1.0, 1.0])
""")


def run(*command, folder, **variables):
    """What a command prints, with nothing in its environment that leads back to the checkout."""
    kept = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "NUMBA_CACHE_DIR")}
    done = subprocess.run(
        list(map(str, command)),
        cwd=folder,
        env=kept | {name: str(value) for name, value in variables.items()},
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def packages_of(environment):
    return Path(sysconfig.get_path("purelib", "venv", {"base": str(environment)}))


def link_requirements(distribution, packages, extra=""):
    """Lend an environment what a distribution declares, pymetis aside, without the network."""
    for needed in map(Requirement, distribution.requires or ()):
        applies = not needed.marker or needed.marker.evaluate({"extra": extra})
        if applies and needed.name != "pymetis":
            lent = metadata.distribution(needed.name)
            for name in {file.parts[0] for file in lent.files} - {"..", "__pycache__"}:
                if not (packages / name).exists():
                    (packages / name).symlink_to(lent.locate_file(name))
            link_requirements(lent, packages)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a copy, so that the checkout gets no build folder and lends no stale one."""
    if Version(require_module("setuptools", "setuptools").__version__) < Version("70.1"):
        missing("setuptools 70.1, which builds wheels")
    source = tmp_path_factory.mktemp("source")
    shutil.copytree(
        ROOT / "blocksolve", source / "blocksolve", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in BUILD_FILES:
        shutil.copy(ROOT / name, source)
    pip = sys.executable, "-m", "pip"
    run(*pip, "wheel", "--no-deps", "--no-index", "--no-build-isolation", ".", folder=source)
    (built,) = source.glob("*.whl")
    return built


@pytest.fixture(scope="module")
def environment(wheel, tmp_path_factory):
    """A new virtual environment that has the wheel and only what it cannot do without."""
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, symlinks=True)
    pip = sys.executable, "-m", "pip", "--python", folder / "bin" / "python"
    run(*pip, "install", "--no-deps", "--no-index", wheel, folder=folder)
    (installed,) = metadata.distributions(path=[str(packages_of(folder))])
    link_requirements(installed, packages_of(folder))
    return folder


@pytest.fixture
def read_only_python(environment):
    """The command that starts Python, for a user who cannot write to the installed package."""
    package = packages_of(environment) / "blocksolve"
    # Root ignores permissions for as long as it has this capability.
    drop = "--inh-caps=-dac_override", "--bounding-set=-dac_override"
    prefix = (require_program("setpriv"), *drop) if os.geteuid() == 0 else ()
    run("chmod", "-R", "a-w", package, folder=environment)
    yield *prefix, environment / "bin" / "python"
    run("chmod", "-R", "u+w", package, folder=environment)


def test_the_wheel_holds_every_file_of_the_package_and_no_other(wheel):
    files = (path for path in (ROOT / "blocksolve").rglob("*") if path.is_file())
    expected = {p.relative_to(ROOT).as_posix() for p in files if "__pycache__" not in p.parts}
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == expected
    assert {Path(name).suffix for name in packed} >= {".py", ".cu", ".cuh", ".h", ".typed"}
    assert wheel.name.endswith("-py3-none-any.whl")


def test_the_readmes_first_command_runs_whole_with_only_what_it_installs(environment, tmp_path):
    python, package = environment / "bin" / "python", packages_of(environment) / "blocksolve"
    extra, example = re.search(FIRST_COMMAND, (ROOT / "README.md").read_text("utf-8")).groups()
    job = ROOT / example, "--length", 12, "--steps", 5
    (extras := tmp_path / "extras").mkdir()
    (installed,) = metadata.distributions(name="blocksolve", path=[str(package.parent)])
    link_requirements(installed, extras, extra)
    # Kernels are stamped with their sources, so those of the checkout need no second compiling.
    expected = run(sys.executable, *job, "--output", "other.png", folder=tmp_path, PYTHONPATH=ROOT)
    for kernel in (ROOT / "blocksolve").glob("**/__pycache__/*.nbc"):
        shutil.copy(kernel, package / kernel.relative_to(ROOT / "blocksolve"))
    printed = run(python, *job, folder=tmp_path, PYTHONPATH=extras)
    (sag,) = (line for line in expected.splitlines() if line.startswith("The tip sank"))
    assert sag in printed
    assert (tmp_path / "soft_beam.png").read_bytes().startswith(b"\x89PNG")


def test_the_library_alone_brings_nothing_optional(environment, tmp_path):
    python, package = environment / "bin" / "python", packages_of(environment) / "blocksolve"
    look = "from importlib.util import find_spec as f; print(f('blocksolve').origin)\n"
    look += "print(f('pymetis'), f('matplotlib'), f('cupy'))"
    found = run(python, "-c", look, folder=tmp_path)
    assert found.splitlines() == [str(package / "__init__.py"), "None None None"]


@pytest.mark.skipif(sys.platform != "linux", reason="the cache folder is the one of Linux")
@pytest.mark.parametrize("home_is_writable", [True, False])
def test_a_read_only_install_keeps_its_kernels_with_the_user_if_it_can(
    read_only_python, home_is_writable, tmp_path
):
    tmp_path.chmod(0o700 if home_is_writable else 0o500)
    home = {"HOME": tmp_path, "XDG_CACHE_HOME": tmp_path / ".cache"}
    assert run(*read_only_python, "-c", SMALL_JOB, folder=tmp_path, **home) == "[2. 6.]\n"
    assert any(tmp_path.glob(".cache/numba/**/*.nbc")) == home_is_writable


def test_the_command_is_installed(environment, tmp_path):
    printed = run(environment / "bin" / "blocksolve", "devices", folder=tmp_path)
    assert "cpu" in printed
    assert "CuPy" in printed  # which is why there is no GPU
