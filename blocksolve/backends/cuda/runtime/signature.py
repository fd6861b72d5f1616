"""The text that is compiled for one kernel instance, and its parameters' types.

The types are read from the source, since CuPy checks no argument. Only plain declarations are
understood: arithmetic types, pointers to them, structs of those, template parameters and file-scope
`using` aliases. The compiler confirms the reading, so a misread signature fails to compile instead
of corrupting a launch.
"""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

KERNEL_DIRECTORY = Path(__file__).parents[1]
COMPILE_OPTIONS = ("--std=c++17",)

# `long` and plain `char` are left out because they differ between platforms.
_ARITHMETIC = {
    "bool": "bool",
    "signed char": "int8",
    "unsigned char": "uint8",
    "short": "int16",
    "unsigned short": "uint16",
    "int": "int32",
    "unsigned": "uint32",
    "unsigned int": "uint32",
    "long long": "int64",
    "unsigned long long": "uint64",
    "float": "float32",
    "double": "float64",
}
_TEMPLATE = r"(?:template\s*<(?P<template>[^<>;{}]*)>\s*)?"
_COMMENT_OR_DIRECTIVE = re.compile(r"//[^\n]*|/\*.*?\*/|^[ \t]*#[^\n]*", re.DOTALL | re.MULTILINE)
_LAUNCH_BOUNDS = re.compile(r"__launch_bounds__\s*\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)")
_ALIAS = re.compile(r"^using\s+(\w+)\s*=\s*([^;]+);", re.MULTILINE)
_LOCAL_INCLUDE = re.compile(r'\s*#\s*include\s*"([^"]+)"')
_PRAGMA_ONCE = re.compile(r"\s*#\s*pragma\s+once")


@dataclass(frozen=True, eq=False)
class Parameter:
    """A kernel parameter or a struct's field. For a pointer, `dtype` is the type pointed to."""

    name: str
    spelling: str
    dtype: np.dtype
    is_pointer: bool = False
    is_const: bool = False
    fields: tuple["Parameter", ...] = ()

    @property
    def storage(self) -> np.dtype:
        """The layout of the bytes that the kernel receives."""
        return np.dtype(np.uint64) if self.is_pointer else self.dtype


@dataclass(frozen=True)
class Signature:
    instance: str
    parameters: tuple[Parameter, ...]


def instance_source(file: str | Path, instance: str, prelude: str = "") -> tuple[str, Signature]:
    """Return self-contained code for an instance such as `factor<float, 32>`, and its signature.

    A relative `file` is looked up among the package's kernels. Headers are pasted in, because
    CuPy's disk cache is keyed on the code it is given and would miss an edit to an included file.
    A `prelude` of generated code goes first.
    """
    code = prelude + _paste_headers(KERNEL_DIRECTORY / file, set())
    # CuPy writes the code to a file in the locale's encoding, which may lack our comments' symbols.
    return _with_checks(code.encode("ascii", "replace").decode(), instance)


def read_signature(code: str, instance: str) -> Signature:
    """Find the `__global__` function that `instance` names, and resolve its parameters' types."""
    code = _LAUNCH_BOUNDS.sub(" ", _COMMENT_OR_DIRECTIVE.sub("", code))
    name, arguments = _split_template(instance)
    pattern = rf"{_TEMPLATE}__global__\s+void\s+{re.escape(name)}\s*\((?P<list>[^()]*)\)"
    kernel = re.search(pattern, code)
    if kernel is None:
        raise ValueError(f"the source declares no `__global__ void {name}(...)`")
    declarations = _split_commas(_instantiate(kernel["list"], kernel["template"], arguments))
    return Signature(instance, tuple(_read_declaration(code, text) for text in declarations))


def _paste_headers(path: Path, seen: set[Path]) -> str:
    """Expand each quoted include once. `#line` keeps diagnostics pointing at the real files."""
    path = path.resolve()
    if path in seen:
        return ""
    seen.add(path)
    lines = [f'#line 1 "{path.name}"']
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), start=1):
        if include := _LOCAL_INCLUDE.match(line):
            lines.append(_paste_headers(path.parent / include[1], seen))
            lines.append(f'#line {number + 1} "{path.name}"')
        else:
            lines.append("" if _PRAGMA_ONCE.match(line) else line)
    return "\n".join(lines)


@functools.cache
def _with_checks(code: str, instance: str) -> tuple[str, Signature]:
    signature = read_signature(code, instance)
    return f'{code}\n#line 1 "signature"\n{_compiler_checks(signature)}\n', signature


def _compiler_checks(signature: Signature) -> str:
    """Return C++ that compiles only if the kernel has the signature that was read."""
    types = ", ".join(parameter.spelling for parameter in signature.parameters)
    conditions = [f"SameType<decltype(&{signature.instance}), void (*)({types})>::value"]
    pending = list(signature.parameters)
    while pending:
        parameter = pending.pop()
        if parameter.fields:
            conditions.append(f"sizeof({parameter.spelling}) == {parameter.dtype.itemsize}")
            conditions += [
                f"sizeof({parameter.spelling}::{field.name}) == {field.storage.itemsize}"
                for field in parameter.fields
            ]
            pending += parameter.fields
    return "\n".join(
        [
            "template <class A, class B> struct SameType { static constexpr bool value = false; };",
            "template <class A> struct SameType<A, A> { static constexpr bool value = true; };",
            *(f'static_assert({text}, "the signature was misread");' for text in conditions),
        ]
    )


def _read_declaration(code: str, text: str) -> Parameter:
    """Read one declaration, such as `const float* __restrict__ values`."""
    declaration = re.fullmatch(r"(.*[\s*>])(\w+)", text.strip(), re.DOTALL)
    if declaration is None:
        raise ValueError(f"cannot read the declaration `{text.strip()}`: write `type name`")
    name = declaration[2]
    target, star, qualifiers = _expand_aliases(code, declaration[1]).partition("*")
    is_const = re.search(r"\bconst\b", target) is not None
    base = " ".join(re.sub(r"\b(const|__grid_constant__)\b", " ", target).split())
    if base in _ARITHMETIC and "*" not in qualifiers:
        dtype = np.dtype(_ARITHMETIC[base])
        if star:
            return Parameter(name, f"{'const ' * is_const}{base}*", dtype, True, is_const)
        return Parameter(name, base, dtype)
    fields = () if star else _read_struct(code, base)
    if not fields:
        raise ValueError(
            f"`{text.strip()}` cannot be passed to a kernel: use one of {', '.join(_ARITHMETIC)}, "
            "a pointer to one, or a struct of those"
        )
    layout = np.dtype([(field.name, field.storage) for field in fields], align=True)
    return Parameter(name, base, layout, fields=fields)


def _read_struct(code: str, spelling: str) -> tuple[Parameter, ...]:
    """Return the data members of a struct, or nothing if the source does not define it."""
    name, arguments = _split_template(spelling)
    head = re.search(rf"{_TEMPLATE}struct\s+{re.escape(name)}\s*\{{", code)
    if head is None:
        return ()
    members = _instantiate(_members(code[head.end() :]), head["template"], arguments)
    return tuple(
        _read_declaration(code, member)
        for member in members.split(";")
        if member.strip() and not re.search(r"\(|\b(static|using)\b", member)
    )


def _members(body: str) -> str:
    """Cut `body` at the struct's closing brace, and put a `;` in place of each method's body."""
    depth, kept = 0, []
    for piece in re.split(r"([{}])", body):
        depth += (piece == "{") - (piece == "}")
        if depth < 0:
            break
        if depth == 0:
            kept.append(";" if piece == "}" else piece)
    return "".join(kept)


def _instantiate(text: str, template: str | None, arguments: list[str]) -> str:
    """Replace the names in a template's parameter list by `arguments`."""
    names = [item.split("=")[0].split()[-1] for item in _split_commas(template or "")]
    if len(names) != len(arguments):
        raise ValueError(f"expected the template arguments {names}, got {arguments}")
    return _substitute(text, dict(zip(names, arguments, strict=True)))


def _expand_aliases(code: str, text: str) -> str:
    # An alias can only use earlier ones, so one backward pass resolves chains.
    for name, meaning in reversed(_ALIAS.findall(code)):
        text = _substitute(text, {name: meaning})
    return text


def _substitute(text: str, meanings: dict[str, str]) -> str:
    return re.sub(r"\w+", lambda word: meanings.get(word[0], word[0]), text)


def _split_template(spelling: str) -> tuple[str, list[str]]:
    """Split `name<a, b>` into its name and its arguments."""
    name, _, rest = spelling.strip().partition("<")
    return name.strip(), _split_commas(rest.removesuffix(">"))


def _split_commas(text: str) -> list[str]:
    """Split at the commas that are outside angle brackets."""
    items, depth = [""], 0
    for character in text:
        depth += (character == "<") - (character == ">")
        if character == "," and depth == 0:
            items.append("")
        else:
            items[-1] += character
    return [item.strip() for item in items if item.strip()]
