from tests.unit.stand_ins import cli, package

__all__ = ["cli", "package"]
