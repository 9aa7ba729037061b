"""A GGUF's metadata, read with its types and ranges checked."""

from dataclasses import dataclass

from layaway.worker.models.header import Damaged, Value

_MAX_INT32 = 2**31 - 1


@dataclass(frozen=True)
class Metadata:
    """`{arch}` in a key stands for the architecture."""

    values: dict[str, Value]

    @property
    def architecture(self) -> str:
        return self.text("general.architecture")

    def get(self, key: str) -> Value | None:
        return self.values.get(self._expand(key))

    def text(self, key: str) -> str:
        value = self.get(key)
        return value.decode(errors="replace") if isinstance(value, bytes) else ""

    def integer(
        self, key: str, default: int | None = None, *, low: int = 0, high: int = _MAX_INT32
    ) -> int:
        value = self.get(key)
        if value is None and default is not None:
            return default
        return self._in_range(key, value, low, high)

    def per_layer(self, key: str, default: list[int], high: int = _MAX_INT32) -> list[int]:
        """A setting that is either one number, or one for each layer."""
        value = self.get(key)
        if value is None:
            return default
        values = value if isinstance(value, list) else [value] * len(default)
        if len(values) != len(default):
            raise Damaged(
                f"is damaged: {self._expand(key)} has {len(values)} values "
                f"for {len(default)} layers"
            )
        return [self._in_range(key, each, 0, high) for each in values]

    def _in_range(self, key: str, value: Value | None, low: int, high: int) -> int:
        if isinstance(value, int) and low <= value <= high:
            return value
        found = "missing" if value is None else f"{value!r:.40}"
        raise Damaged(
            f"is damaged: {self._expand(key)} is {found}, and must be from {low} to {high}"
        )

    def _expand(self, key: str) -> str:
        return key.replace("{arch}", self.architecture) if "{arch}" in key else key
