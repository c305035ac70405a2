"""Lays out the docs site as the repository is laid out, so that the same links work in both."""

from pathlib import Path
from typing import Any

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
#: The pages, and the files that they link to.
PUBLISHED = (
    "*.md",
    "LICENSE",
    "docs/**/*.*",
    "examples/*.*",
    "benches/ops.rs",
    "build/declarations/mod.rs",
)
MODULES = "ops", "nn", "optim", "features", "embedding", "jagged", "sparse", "fp8"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    of_theme = [file for file in files if file.src_dir != config.docs_dir]
    published = [
        File(str(path.relative_to(ROOT)), str(ROOT), config.site_dir, config.use_directory_urls)
        for pattern in PUBLISHED
        for path in ROOT.glob(pattern)
    ]
    generated = [
        File.generated(config, f"api/{name}.md", content=f"# {name}\n\n::: {name}\n")
        for name in (f"serrate.{module}" for module in MODULES)
    ]
    return Files([*of_theme, *published, *generated])


def is_public_op(member: griffe.Object | griffe.Alias) -> bool:
    try:
        decorators = getattr(member, "decorators", [])
    except griffe.AliasResolutionError:  # It comes from another package.
        return False
    return any(str(each.value).startswith("public.") for each in decorators)


class Docstrings(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        """`serrate.ops` computes its `__all__`, which griffe cannot follow."""
        for name, member in list(pkg["ops"].members.items()):
            if not is_public_op(member):
                del pkg["ops"].members[name]

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        """Griffe takes a section for code only if its title is in the plural."""
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")
