"""Compares our ctypes declarations with a library's real headers, by asking the C compiler about each one.

    found = declarations(some_module, prefixes=("CL_",))
    assert compare(found, Header(["CL/cl.h"])) == []

It needs gcc, whose -aux-info lists the prototypes that a header declares.
"""

import ctypes
import dataclasses
import enum
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hva.drivers.table import Entry
from support.toolchain import fetched, program

RECORDS = (ctypes.Structure, ctypes.Union)
# What __builtin_classify_type answers.
KINDS = {1: "integer", 2: "integer", 3: "integer", 4: "integer", 5: "pointer", 8: "float", 12: "struct", 13: "struct"}
# What a vendor appends to a function's name when its arguments change.
REVISION = re.compile(r"(_v\d+|R\d{4})$")


@dataclass(frozen=True)
class Header:
    files: Sequence[str]
    flags: Sequence[str] = ()
    # C text that follows the includes, for instance to declare a function that is only reached through a pointer.
    extra: str = ""
    # Integer types that stand for an address or a handle, which we may pass as pointers.
    handles: Sequence[str] = ()

    @property
    def text(self):
        return "".join(f"#include <{file}>\n" for file in ["stddef.h", "stdio.h", *self.files]) + self.extra + "\n"


# No public header declares the calls that HIP's compiler emits. These follow hip_platform.cpp in ROCm's clr.
HIP_REGISTRATION = """
    void **__hipRegisterFatBinary(const void *);
    void __hipRegisterFunction(void **, const void *, char *, const char *, unsigned,
        void *, void *, void *, void *, int *);
    void __hipRegisterVar(void **, void *, char *, char *, int, size_t, int, int);
"""


def gpu_header(vendor, folder, file=None):
    if vendor == "hip":
        flags = ["-D__HIP_PLATFORM_AMD__", f"-I{fetched(folder)}"]
        return Header([file or "hip/hip_runtime_api.h"], flags, HIP_REGISTRATION)
    return Header([file or "cuda.h"], [f"-I{fetched(folder)}"], handles=["CUdeviceptr", "CUmemGenericAllocationHandle"])


@dataclass
class Declarations:
    functions: list[Entry] = field(default_factory=list)
    structs: list[type] = field(default_factory=list)
    constants: list[tuple[str, int]] = field(default_factory=list)


@dataclass(frozen=True)
class Difference:
    """`theirs` is None where the header lacks the thing."""

    name: str
    aspect: str
    ours: object
    theirs: object

    def __repr__(self):
        return f"{self.name}: {self.aspect} is {self.ours} here and {self.theirs} in the header"


def declarations(*roots, prefixes=()):
    """All that the given modules, or other values, hold at any depth. Modules that they import are not entered.

    A struct's C name is its `c_name`, or else its class's. An enum member's is its own, after its class's
    `__c_prefix__` if there is one. Any other integer counts if its name starts with one of `prefixes`.
    """
    found, seen = Declarations(), {}

    def visit(name, value):
        if type(value) is int and isinstance(name, str) and name.startswith(tuple(prefixes)):
            found.constants.append((name, value))
        elif id(value) not in seen:
            seen[id(value)] = value
            _collect(found, value)
            for inner in _contents(value):
                visit(*inner)

    for root in roots:
        visit(None, vars(root) if isinstance(root, type(re)) else root)
    return found


def _collect(found, value):
    if isinstance(value, Entry):
        found.functions.append(value)
    elif _is(value, RECORDS) and hasattr(value, "_fields_"):
        found.structs.append(value)
    elif _is(value, enum.Enum) and issubclass(value, int):
        prefix = getattr(value, "__c_prefix__", "")
        found.constants += [(prefix + name, int(member)) for name, member in value.__members__.items()]


def _contents(value):
    if isinstance(value, Mapping):
        return [item for item in value.items() if not str(item[0]).startswith("__")]
    if isinstance(value, list | tuple | set | frozenset):
        return [(None, item) for item in value]
    if isinstance(value, enum.Enum):
        return [(None, type(value))]
    if _is(value, (ctypes._Pointer, ctypes.Array)):
        return [(None, getattr(value, "_type_", None))]
    if _is(value, RECORDS):
        return [(None, member[1]) for member in getattr(value, "_fields_", ())]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(member.name, getattr(value, member.name)) for member in dataclasses.fields(value)]
    return []


def _is(value, bases):
    return type(value) is not type(list[int]) and isinstance(value, type) and issubclass(value, bases)


def compare(found, header):
    """Every way in which the declarations differ from the header."""
    with tempfile.TemporaryDirectory() as folder:
        compiler = _Compiler(header, Path(folder))
        differences = [
            *_constants(compiler, found.constants),
            *_structs(compiler, found.structs),
            *_functions(compiler, found.functions),
        ]
    return list(dict.fromkeys(differences))


def _constants(compiler, constants):
    theirs = compiler.evaluate(f"(long long)({name})" for name, _ in constants)
    for name, ours in constants:
        value = theirs[f"(long long)({name})"]
        if value is None or value != ctypes.c_longlong(ours).value:
            yield Difference(name, "value", ours, value)


def _structs(compiler, structs):
    names = {struct: getattr(struct, "c_name", struct.__name__) for struct in structs}
    spellings = {name: [name, f"struct {name}", f"union {name}"] for name in names.values()}
    # The cast refuses a function that shares the struct's name.
    sizes = compiler.evaluate(f"sizeof(*({spelled} *)0)" for each in spellings.values() for spelled in each)
    members = {_element(member[1]) for struct in structs for member in struct._fields_}
    questions = []
    for struct, name in names.items():
        spelled = next((each for each in spellings[name] if sizes[f"sizeof(*({each} *)0)"] is not None), None)
        if spelled:
            questions.append((name, "size", ctypes.sizeof(struct), f"sizeof({spelled})"))
            for path, offset, size in _fields(struct):
                questions.append((f"{name}.{path}", "offset", offset, f"offsetof({spelled}, {path})"))
                questions.append((f"{name}.{path}", "size", size, f"sizeof((({spelled} *)0)->{path})"))
        elif struct not in members:  # A member's type may have no name in C; its fields are compared in its parent.
            yield Difference(name, "size", ctypes.sizeof(struct), None)
    theirs = compiler.evaluate(question[-1] for question in questions)
    for name, aspect, ours, expression in questions:
        if theirs[expression] != ours:
            yield Difference(name, aspect, ours, theirs[expression])


def _element(ctype):
    return _element(ctype._type_) if _is(ctype, ctypes.Array) else ctype


def _fields(struct, path="", base=0):
    """Path, offset and size of each field at any depth. A name with a leading underscore is our own padding."""
    for name, ctype, *_ in struct._fields_:
        offset = base + getattr(struct, name).offset
        if name in getattr(struct, "_anonymous_", ()):
            yield from _fields(ctype, path, offset)
        elif not name.startswith("_"):
            yield path + name, offset, ctypes.sizeof(ctype)
            if _is(_element(ctype), RECORDS):
                yield from _fields(_element(ctype), path + name + ("." if _is(ctype, RECORDS) else "[0]."), offset)


def _functions(compiler, entries):
    prototypes = compiler.prototypes()
    current = compiler.expand(REVISION.sub("", entry.symbol) for entry in entries)
    slots = []
    for entry in entries:
        mapped = current[REVISION.sub("", entry.symbol)]
        # The header may also offer a later revision under its own name, beside the plain one.
        if mapped not in (entry.symbol, REVISION.sub("", entry.symbol)) and mapped in prototypes:
            yield Difference(entry.symbol, "symbol", entry.symbol, mapped)
        elif entry.symbol not in prototypes:
            yield Difference(entry.symbol, "symbol", entry.symbol, None)
        elif len(entry.args) != len(types := prototypes[entry.symbol]) - 1:
            yield Difference(entry.symbol, "arity", len(entry.args), len(types) - 1)
        else:
            pairs = enumerate(zip([entry.returns.ctype, *entry.args], types, strict=True))
            slots += [(entry.symbol, f"argument {index}" if index else "result", *pair) for index, pair in pairs]
    answers = compiler.evaluate(question for *_, spelled in slots for question in _about(spelled))
    for symbol, aspect, ctype, spelled in slots:
        kind, size, target = (answers[question] for question in _about(spelled))
        ours, theirs = _shape(ctype), "void" if spelled == "void" else f"{KINDS.get(kind)} of {size}"
        if _is(ctype, ctypes._Pointer) and not re.fullmatch(r"(const )?void \*", spelled):
            ours, theirs = f"{ours} to {ctypes.sizeof(ctype._type_)}", f"{theirs} to {target}"
        if ours != theirs and not (spelled in compiler.header.handles and ours == f"pointer of {size}"):
            yield Difference(symbol, aspect, ours, theirs)


def _about(spelled):
    value = f"(*(__typeof__({spelled}) *)0)"
    return f"__builtin_classify_type({value})", f"sizeof({value})", f"sizeof(*{value})"


def _shape(ctype):
    if ctype is None:
        return "void"
    if _is(ctype, RECORDS):
        kind = "struct"
    elif _is(ctype, (ctypes._Pointer, ctypes._CFuncPtr, ctypes.c_void_p, ctypes.c_char_p)):
        kind = "pointer"
    else:
        kind = "float" if _is(ctype, (ctypes.c_float, ctypes.c_double)) else "integer"
    return f"{kind} of {ctypes.sizeof(ctype)}"


@dataclass
class _Compiler:
    header: Header
    folder: Path

    def _run(self, body, *flags, check=True):
        (self.folder / "probe.c").write_text(self.header.text + body)
        command = [program("gcc"), "-w", "-ftrack-macro-expansion=0", *map(str, self.header.flags), *flags, "probe.c"]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, check=False)
        assert not (check and done.returncode), done.stderr
        return done

    def evaluate(self, expressions):
        """The value of each integer expression, or None for one that doesn't compile."""
        values = dict.fromkeys(expressions)
        asked = list(values)
        while True:
            lines = "".join(f'printf("%lld\\n", (long long)({expression}));\n' for expression in asked)
            done = self._run(f'int main(void) {{\n#line 1 "asked"\n{lines}}}\n', "-o", "probe", check=False)
            if not done.returncode:
                break
            refused = {int(line) for line in re.findall(r"^asked:(\d+):(?:\d+:)? error", done.stderr, re.MULTILINE)}
            assert refused & set(range(1, len(asked) + 1)), done.stderr
            asked = [expression for line, expression in enumerate(asked, 1) if line not in refused]
        printed = subprocess.check_output([self.folder / "probe"], text=True).split()
        return values | dict(zip(asked, map(int, printed), strict=True))

    def expand(self, names):
        """What the header's macros turn each name into."""
        text = self._run("".join(f'@ "{name}" {name}\n' for name in names), "-E", "-P").stdout
        return dict(re.findall(r'^@ "(\w+)" (.*)$', text, re.MULTILINE))

    def prototypes(self):
        """By symbol, the C types of the result and of each argument."""
        self._run("", "-fsyntax-only", "-aux-info", "prototypes")
        pattern = r"\*/ (?:extern|static) ([^(]*?) ?(\w+) \((.*)\);$"
        found = re.findall(pattern, (self.folder / "prototypes").read_text(), re.MULTILINE)
        return {name: [result, *_split(arguments)] for result, name, arguments in found}


def _split(arguments):
    """Splits at the commas that are outside any parentheses."""
    parts = []
    for piece in [] if arguments in ("void", "/* ??? */") else arguments.split(", "):
        if parts and parts[-1].count("(") > parts[-1].count(")"):
            parts[-1] += f", {piece}"
        else:
            parts.append(piece)
    return parts
