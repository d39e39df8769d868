"""The resolver, held against what Python finds when it really imports the same package."""

import json
import subprocess
import sys

import pytest

from otel_llm_inference.doctor.source import Absent, Opaque, Source

FILES = {
    "shop/__init__.py": "from .inner.impl import Engine as Exported\nfrom .stars import *\nfrom . import ring",
    "shop/stars.py": "def starred(a, /, b, *rest, c, **more): ...",
    "shop/ring.py": "import shop\ntry: from shop.stars import starred\nexcept ImportError:\n    def starred(): ...",
    "shop/base.py": (
        "import abc\nfrom typing import Generic, TypeVar\nT = TypeVar('T')\n"
        "class Base(abc.ABC, Generic[T]):\n    def inherited(self, x): ...\n    def overridden(self, old): ..."
    ),
    "shop/inner/impl.py": (
        "import functools, os, shop.base\nfrom ..base import Base\n"
        "class Mixin(dict): ...\n"
        "class Engine(Mixin, Base[int]):\n    async def overridden(self, new): ...\n    alias = overridden\n"
        "class Dotted(shop.base.Base): ...\n"
        "def cached(key): ...\ncached = functools.cache(cached)\n"
        "if os.environ.get('NEVER'):\n    Engine = Dotted"
    ),
    "shop/dark.py": (
        "from far import Far\nfrom shop.dark import loop\nclass Near(Far): ...\nclass Own(Own): ...\nmade = make()"
    ),
    "shop/lazy.py": "def __getattr__(name): ...",
    "shop/broken.py": "def (",
    "shop/native.cpython-311-x86_64-linux-gnu.so": "",
}
FOUND = [
    "shop:Exported.overridden",
    "shop:Exported.inherited",
    "shop:Exported.alias",
    "shop:starred",
    "shop:ring.starred",
    "shop.inner.impl:Dotted.overridden",
    "shop.inner.impl:cached",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def test_it_finds_what_an_import_finds(folder):
    signatures = f"map(inspect.signature, map(pkgutil.resolve_name, {FOUND}))"
    code = f"import inspect, json, pkgutil; print(json.dumps([[*each.parameters] for each in {signatures}]))"
    imported = subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, check=True)
    assert [Source([folder]).parameters(each) for each in FOUND] == json.loads(imported.stdout)


@pytest.mark.parametrize(
    ("target", "error", "message"),
    [
        ("shop.gone:f", Absent, "there is no module shop.gone"),
        ("shop:Gone.f", Absent, "shop has no Gone"),
        ("shop:Exported.gone", Absent, "Engine has no gone"),
        ("shop:Exported", Absent, "not a function"),
        ("shop.dark:loop", Absent, "has no loop"),
        ("shop.dark:Own.f", Absent, "has no f"),
        ("shop.dark:Near.f", Opaque, "may inherit f from Far"),
        ("shop.dark:made", Opaque, "at run time"),
        ("shop.lazy:f", Opaque, "at run time"),
        ("shop.broken:f", Opaque, "cannot be parsed"),
        ("shop.native:f", Opaque, "is compiled"),
    ],
)
def test_it_tells_absent_from_unknowable(folder, target, error, message):
    with pytest.raises(error, match=message):
        Source([folder]).parameters(target)
