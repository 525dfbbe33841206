"""Install a built wheel, then the git URL, in a clean environment outside the checkout, and run each op there.

python tests/install_check.py [more arguments for pip install]
"""

import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
HAS_DSL_BUILD = sys.platform == "linux" and sys.version_info < (3, 15)


def main(pip_arguments):
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        venv.create(directory / "venv", symlinks=True, with_pip=True)
        environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}

        def run_python(*arguments):
            subprocess.run([directory / "venv/bin/python", *arguments], cwd=directory, env=environment, check=True)

        run_python("-m", "pip", "wheel", "--quiet", "--no-deps", ROOT)
        (wheel,) = directory.glob("*.whl")
        for index, source in enumerate((wheel, f"git+{ROOT.as_uri()}")):
            environment["AVKERNELS_CACHE_DIR"] = str(directory / f"cache{index}")
            run_python("-m", "pip", "install", "--quiet", "--only-binary", ":all:", source, *pip_arguments)
            run_python("-m", "avkernels")
            if HAS_DSL_BUILD:
                run_python("-m", "avkernels", "precompile", "--op", "norm", "--shape", "1,96,2,8,8", "1,192,2,8,8")
            run_python("-m", "pip", "uninstall", "--quiet", "--yes", "avkernels")
    print("Both installs work.")


if __name__ == "__main__":
    main(sys.argv[1:])
