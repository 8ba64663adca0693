"""Programs that answer questions as a runsc of some release would, and can do nothing else."""


def script(version, drivers=(), flags=()):
    answers = {
        "--version": f"runsc version {version}",
        "nvproxy": "\n".join(drivers),
        "flags": "\n".join(f"  -{flag}" for flag in flags),
    }
    return b"#!/bin/sh\n" + b"".join(
        f"[ $1 != {question} ] || echo '{answer}'\n".encode() for question, answer in answers.items()
    )


def program(path, version, drivers=(), flags=(), alone=False):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(script(version, drivers, flags))
    path.chmod(0o755)
    if not alone:
        (path.parent / "gvisor-bin").mkdir(exist_ok=True)
        (path.parent / "gvisor-bin/gvisor_sentry").touch(0o755)
    return path
