"""What the compiler made of the x86-64 kernels, read from a build by setup.py."""

import re
import subprocess
from functools import cache
from pathlib import Path

import pytest

OBJECTS = Path(__file__).parents[2] / "build/disassembly/csrc"
# VEX and EVEX instructions start with v, and those on AVX-512's masks with k.
NEEDS_AVX = re.compile(r"^[vk]")


def output_of(*command) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@cache
def functions(name: str) -> dict[str, list[tuple[int, str]]]:
    """Each function's instructions and their addresses, by its mangled name."""
    listing = output_of("objdump", "-d", "--no-show-raw-insn", OBJECTS / f"{name}.o")
    _, *parts = re.split(r"^\w+ <(.+)>:$", listing, flags=re.MULTILINE)
    return {
        symbol: [(int(at, 16), text) for at, text in re.findall(r"(\w+):\t(.+)", body)]
        for symbol, body in zip(parts[::2], parts[1::2], strict=True)
    }


def using_avx(name: str) -> set[str]:
    found = functions(name).items()
    return {symbol for symbol, code in found if any(NEEDS_AVX.match(text) for _, text in code)}


@pytest.mark.parametrize("name", ["module", "threads", "target_baseline"])
def test_code_for_every_processor_has_no_avx(name):
    assert functions(name)
    assert not using_avx(name)


@pytest.mark.parametrize("name", ["target_avx2", "target_avx512"])
def test_avx_code_is_reached_only_through_its_table_of_kernels(name):
    path = OBJECTS / f"{name}.o"
    shared = output_of("nm", "--defined-only", "--extern-only", "--just-symbols", path).split()
    assert using_avx(name)
    assert not using_avx(name) & set(shared)
    assert ".init_array" not in output_of("objdump", "-h", path), "code runs at import"


def inner_loops(code: list[tuple[int, str]]) -> list[list[str]]:
    """The runs of instructions with no jump but the last, which goes back to the first."""
    jumps = [(at, re.match(r"j\w+\s+(\w+) <", text)) for at, text in code]
    spans = [(int(jump[1], 16), at) for at, jump in jumps if jump]
    loops = [[text for at, text in code if first <= at <= last] for first, last in spans]
    return [loop for loop in loops if sum(text.startswith("j") for text in loop) == 1]


@pytest.mark.parametrize(
    ("name", "register", "accumulators", "product", "instruction"),
    [
        ("target_avx512", "zmm", 24, "8Multiply", "vfmadd"),
        ("target_avx512", "zmm", 24, "13MultiplyPairs", "vdpbf16"),
        ("target_avx2", "ymm", 12, "8Multiply", "vfmadd"),
    ],
)
def test_the_register_tile_multiplies_whole_vectors_and_spills_none(
    name, register, accumulators, product, instruction
):
    # strips<kPanelVectors, T, Multiply, ...> is the full tile of an ordinary product.
    wanted = re.compile(rf"6stripsILi{accumulators // 6}E[fd]NS\w_{product}(?!.*\.cold)")
    products = {symbol: code for symbol, code in functions(name).items() if wanted.search(symbol)}
    assert products
    for symbol, code in products.items():
        fma = re.compile(rf"{instruction}\w+ .*%({register}\d+)$")
        tiles = [
            loop
            for loop in inner_loops(code)
            if len({match[1] for match in map(fma.match, loop) if match}) >= accumulators
        ]
        assert tiles, symbol
        spill = re.compile(rf"(?=.*%{register}).*\(%rsp|.*%{register}\d+,\S*\(")
        assert not [text for loop in tiles for text in loop if spill.match(text)], symbol
