"""What binaries need from a host, by their ELF headers: outside libraries, and versions of the C and C++ runtimes."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from elftools.common.exceptions import ELFError
from elftools.elf.dynamic import DynamicSection
from elftools.elf.elffile import ELFFile
from elftools.elf.gnuversions import GNUVerNeedSection

from harness.parsers.device_names import is_llama_library
from harness.schema.build import HostNeeds, as_numbers

_MACHINES = {"EM_X86_64": "x86_64", "EM_386": "i386", "EM_RISCV": "riscv64", "EM_S390": "s390x", "EM_PPC64": "ppc64le"}
# Versions that are spelled in another way, with the release that first had each.
_EQUIVALENT = {
    "GLIBC_ABI_DT_RELR": "GLIBC_2.36",
    **{
        f"CXXABI_1.3.{abi}": f"GLIBCXX_3.4.{minor}"
        for abi, minor in {7: 18, 8: 20, 9: 21, 10: 22, 11: 23, 12: 26, 13: 29, 14: 31, 15: 33}.items()
    },
}


class Elf(NamedTuple):
    machine: str
    soname: str | None
    needed: tuple[str, ...]
    search: tuple[Path, ...]
    """The folders of its run path that are relative to the file itself."""
    versions: tuple[tuple[str, str], ...]
    """Each version of a symbol that it needs, after the library that must have it."""
    comment: str


def read_elf(path: Path) -> Elf | None:
    """Return None for a file that is not ELF, or is damaged."""
    try:
        with path.open("rb") as file:
            return _read(ELFFile(file), path.resolve().parent)
    except (ELFError, OSError, ValueError, OverflowError, AssertionError):
        return None


def _read(elf: ELFFile, folder: Path) -> Elf:
    tags: dict[str, list[str]] = {name: [] for name in ("soname", "needed", "runpath", "rpath")}
    versions, comment = [], b""
    for section in elf.iter_sections():
        if isinstance(section, DynamicSection):
            for tag in section.iter_tags():
                if (name := str(tag["d_tag"]).removeprefix("DT_").lower()) in tags:
                    tags[name].append(getattr(tag, name))
        elif isinstance(section, GNUVerNeedSection):
            versions += [(str(of.name), each.name) for of, listed in section.iter_versions() for each in listed]
        elif section.name == ".comment":
            comment = section.data()
    if not elf.num_sections():
        raise ValueError("without its sections, the file would seem to need nothing")
    places = (
        re.sub(r"^\$\{?ORIGIN\}?", "\0", each) for text in tags["runpath"] or tags["rpath"] for each in text.split(":")
    )
    return Elf(
        machine=_MACHINES.get(machine := str(elf["e_machine"]), machine.removeprefix("EM_").lower()),
        soname=next(iter(tags["soname"]), None),
        needed=tuple(tags["needed"]),
        search=tuple(Path(f"{folder}{each[1:]}") for each in places if each.startswith("\0")),
        versions=tuple(versions),
        comment="; ".join(filter(None, comment.decode(errors="replace").split("\0")))[:200],
    )


def needs_of(paths: Iterable[Path]) -> HostNeeds | None:
    """A library that they bring along and find by a relative run path counts as theirs, with its own needs."""
    queue, read, own = sorted({path.resolve() for path in paths}), [], set()
    for path in queue:
        if (elf := read_elf(path)) is None:
            return None
        read.append(elf)
        own |= {path.name, elf.soname} if is_llama_library(path.name) else set()
        for name in elf.needed:
            if found := next((each / name for each in elf.search if (each / name).is_file()), None):
                own.add(name)
                queue += [] if found.resolve() in queue else [found.resolve()]
    versions = {_EQUIVALENT.get(name, name) for elf in read for library, name in elf.versions if library not in own}
    libraries = tuple(sorted({name for elf in read for name in elf.needed} - own))
    glibc, glibcxx = _newest("GLIBC", versions), _newest("GLIBCXX", versions)
    return HostNeeds(machine=read[0].machine, libraries=libraries, glibc=glibc, glibcxx=glibcxx) if read else None


def _newest(prefix: str, versions: Iterable[str]) -> str | None:
    found = (re.fullmatch(rf"{prefix}_(\d{{1,4}}(?:\.\d{{1,4}})+)", name) for name in versions)
    return max((each[1] for each in found if each), key=as_numbers, default=None)
