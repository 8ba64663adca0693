"""Accounts, logins and AppArmor policy in the emulated machine."""

import os
import shlex
import subprocess
import time
from pathlib import Path

if "SANDBOX_TEST_RUNSC" not in os.environ or os.uname().nodename != "server":
    raise RuntimeError("These tests change the machine. Run them with `make test-systemd`.")

CHECKOUT = Path(__file__).parents[2]
PATIENCE = 300
# An emulated machine has no time to spare for a pool, a save or large imports.
SETTINGS = """
isolation = "gvisor"
cpus = 1
memory = "300MiB"
processes = 32
pool_size = 0
preload = "off"
checkpoints = "manual"
"""

# Ubuntu's Linux moves a process to the profile of this name as it makes a user namespace, unless it is root's
# or has a profile already. Debian's cannot, so here a process is in that profile from its start. It leaves as
# an unconfined one would, by executing a file to which a profile attaches. Only sudo is let out besides.
_RULE = """
abi <abi/4.0>,
profile unprivileged_userns flags=(attach_disconnected, mediate_deleted) {{
  {rules}
  deny change_profile,
  network, unix, signal, ptrace, dbus, mqueue, mount, umount, pivot_root,
  /{{,**}} rwlkm,
  /** pix,
  /usr/bin/sudo ux,
}}
"""
RESTRICTED = ["aa-exec", "--profile=unprivileged_userns", "--"]
RESTRICTED_UNIT = "[Service]\nAppArmorProfile=unprivileged_userns\n"


def restrict_users():
    """As on Ubuntu, the namespace is made, and gives no capability."""
    run("apparmor_parser", "--replace", input=_RULE.format(rules="userns, deny capability,"))


def restrict_the_service():
    """Its root needs capabilities, so the namespace is refused, as on an Ubuntu that lacks the profile."""
    run("apparmor_parser", "--replace", input=_RULE.format(rules="deny userns, capability,"))


def run(*command, status=0, input=""):
    done = subprocess.run(command, input=input, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert done.returncode == status, done.stdout
    return done.stdout


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.5)
    return result


def printed_command(output):
    (command,) = [line.strip() for line in output.splitlines() if "sudo" in line]
    return command


def prepare():
    os.symlink(os.environ["SANDBOX_TEST_RUNSC"], "/usr/local/bin/runsc")
    for key in ("/etc/ssh/ssh_host_ed25519_key", "/etc/ssh/login"):
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
    Path("/etc/ssh/sshd_config").write_text("UsePAM yes\nAuthorizedKeysFile /etc/ssh/login.pub\n")


class User:
    def __init__(self, name, uid):
        self.name, self.uid, self.home = name, uid, Path("/home", name)
        run("useradd", "--create-home", f"--uid={uid}", "--shell=/bin/bash", name)
        for folder in (".jupyter", "project"):
            (self.home / folder).mkdir()
        (self.home / ".jupyter/sandbox.toml").write_text(SETTINGS)
        run("chown", "--recursive", f"{name}:", self.home)

    def _restricted(self, script):
        variables = [f"{name}={os.environ[name]}" for name in ("PATH", "LANG", "PYTHONDONTWRITEBYTECODE")]
        return ["/usr/bin/env", *variables, *RESTRICTED, "bash", "-ec", f"cd {self.home}/project; {script}"]

    def login(self, script):
        """The command that runs a script in a new SSH session."""
        options = ["-oProxyCommand=/usr/sbin/sshd -i", "-oStrictHostKeyChecking=no", "-oLogLevel=error"]
        options += ["-oKexAlgorithms=curve25519-sha256", "-i/etc/ssh/login"]
        return ["ssh", *options, f"{self.name}@localhost", shlex.join(self._restricted(script))]

    def ssh(self, script, **expected):
        return run(*self.login(script), **expected)

    def job(self, script, **expected):
        """Run a script as cron or a system's unit would, with no session and none of its variables."""
        user = ["setpriv", f"--reuid={self.uid}", f"--regid={self.uid}", "--clear-groups", "--reset-env"]
        return run(*user, *self._restricted(script), **expected)

    def processes(self):
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            try:
                if f"\nUid:\t{self.uid}\t" in (folder / "status").read_text():
                    found.append(folder)
            except (FileNotFoundError, ProcessLookupError):
                pass
        return found
