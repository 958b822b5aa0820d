"""The declarations of options mean the same on every Python."""

import pytest

from halfbyte import options


@pytest.mark.parametrize("owner", ["Settings", "Limits", "ServerConfig", "Quantizing"])
def test_no_member_hides_a_name_that_an_annotation_may_use(owner):
    """From Python 3.14, an annotation sees even the members that follow it."""
    assert vars(getattr(options, owner)).keys() & vars(options).keys() == {"__doc__"}
