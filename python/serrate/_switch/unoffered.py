"""Names that must exist for code to import, and that raise when they are used."""

from typing import ClassVar, NoReturn


def refuse(name: str, feature: str, /, *_arguments: object) -> NoReturn:
    raise NotImplementedError(
        f"serrate does not offer {feature}, so {name} needs a build of fbgemm-gpu that has it"
    )


class Placeholder:
    """A class that works in annotations, in `isinstance` and as a base, but raises when called."""

    feature: ClassVar[str]

    def __new__(cls, *_arguments: object, **_keywords: object) -> "Placeholder":
        refuse(cls.__name__, cls.feature)


def placeholders(feature: str, *names: str) -> dict[str, object]:
    """Makes a placeholder for each name, whether upstream has a class or a function there."""
    return {name: type(name, (Placeholder,), {"feature": feature}) for name in names}
