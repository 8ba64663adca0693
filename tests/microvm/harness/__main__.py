import os
import sys

from . import emulator, supplies


def main(command):
    supplies.fetch()
    variables = {
        "PATH": f"{os.path.dirname(sys.executable)}:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin",
        "HOME": os.path.expanduser("~"),
        "LANG": "C.UTF-8",
        "SANDBOX_TEST_ISOLATION": "microvm",
    }
    return emulator.run(command, variables)


sys.exit(main(sys.argv[1:]))
