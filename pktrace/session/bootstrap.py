"""The first code to run on a remote host. It is sent as text, and never imported here.

It announces itself, reads the collector's files from stdin, and imports them from memory. An old Python
must be able to parse it, so that it gets as far as saying how old it is.
"""

import os
import sys


def receive() -> bytes:
    def read(count: int) -> bytes:
        data = b""
        while len(data) < count:
            more = os.read(0, count - len(data))
            if not more:
                sys.exit(1)
            data += more
        return data

    return read(int(read(12)))


def install(bundle: bytes) -> None:
    import marshal
    import zlib
    from importlib.machinery import ModuleSpec, SourceFileLoader
    from importlib.util import spec_from_file_location

    files = marshal.loads(zlib.decompress(bundle))

    class Loader(SourceFileLoader):
        def get_data(self, path: str) -> bytes:
            if path not in files:
                raise FileNotFoundError(path)
            return bytes(files[path])

        def listdir(self, folder: str) -> "list[str]":
            return [os.path.basename(path) for path in files if os.path.dirname(path) == folder]

        def path_stats(self, path: str) -> "dict[str, float]":
            raise OSError(path)  # so that no bytecode is looked for

    class Finder:
        def find_spec(self, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
            stem = "/<shipped>/" + name.replace(".", "/")
            for file in (stem + "/__init__.py", stem + ".py"):
                if file in files:
                    return spec_from_file_location(name, file, loader=Loader(name, file))
            return None

    sys.meta_path.insert(0, Finder())


def run(mark: str) -> None:
    facts = (mark, "hello", sys.platform, str(sys.version_info[0]), str(sys.version_info[1]))
    os.write(1, (" ".join(facts) + "\n").encode())
    install(receive())
    from pktrace.collect.serve import main

    main()
