from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("example", ["evidence_api", "assembly_api"])
def test_the_recipes_show_the_policy_that_the_example_runs(example):
    policy = (ROOT / "examples" / example / "caudal.toml").read_text()
    assert f"```toml\n{policy}```" in (ROOT / "docs" / "recipes.md").read_text()
