"""The recordings of a file of tests are one archive, since their tables of names are nearly the same."""

import io
import tarfile
from pathlib import Path

FOLDER = Path(__file__).with_name("recordings")
KERNELS = ("7.3", "6.12", "6.1")  # of those that give the same result, the first one's recording is kept


def groups():
    return sorted(path.name.removesuffix(".tar.xz") for path in FOLDER.glob("*.tar.xz"))


def _order(member):
    name, _, kernel = member.rpartition("@")
    return name, KERNELS.index(kernel) if kernel in KERNELS else len(KERNELS), kernel


def unpack(group, folder):
    """The path of each recording, by `NAME@KERNEL`."""
    archive, paths = FOLDER / f"{group}.tar.xz", {}
    if archive.exists():
        with tarfile.open(archive) as members:
            for number, member in enumerate(members):
                paths[member.name] = path = Path(folder, f"{group}-{number}")
                path.write_bytes(members.extractfile(member).read())
    return paths


def in_order(paths):
    return {name: paths[name] for name in sorted(paths, key=_order)}


def pack(group, paths):
    with tarfile.open(FOLDER / f"{group}.tar.xz", "w:xz") as archive:
        for name, path in in_order(paths).items():
            content, member = path.read_bytes(), tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
