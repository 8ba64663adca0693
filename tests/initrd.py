"""The initial RAM disk of an emulated machine or a microVM: BusyBox, a script and kernel modules."""

import lzma
import os


def copy_modules(work, made, modules):
    """Unpack the named modules and their dependencies from ``work`` into ``made``, in loading order."""
    available = {path.name.split(".")[0].replace("-", "_"): path for path in work.rglob("*.ko.xz")}
    (made / "modules").mkdir()

    def add(name):
        if name in available:  # Otherwise it is built in, or has been added.
            code = lzma.decompress(available.pop(name).read_bytes())
            for needed in code.split(b"\0depends=")[1].split(b"\0")[0].decode().split(","):
                add(needed.replace("-", "_"))
            (made / "modules" / f"{len(os.listdir(made / 'modules')):02}-{name}.ko").write_bytes(code)

    for name in modules.split():
        add(name)


def boot_archive(init, busybox, kernel):
    """A cpio archive with the script ``init``, and the modules that were copied to the folder ``kernel``."""
    files = {
        **dict.fromkeys(["bin", "dev", "proc", "root", "modules"]),
        "init": init.encode(),
        "bin/busybox": busybox.read_bytes(),
        **{f"modules/{path.name}": path.read_bytes() for path in (kernel / "modules").iterdir()},
        "TRAILER!!!": b"",
    }
    archive = bytearray()
    for number, (name, content) in enumerate(files.items(), 1):
        mode = 0o040755 if content is None else 0o100755
        fields = [number, mode, 0, 0, 1, 0, len(content or b""), 0, 0, 0, 0, len(name) + 1, 0]
        for part in (f"070701{''.join(f'{field:08x}' for field in fields)}{name}\0".encode(), content or b""):
            archive += part
            archive += bytes(-len(archive) % 4)
    return bytes(archive)
