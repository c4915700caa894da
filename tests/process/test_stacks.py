"""Whose code a file holds, and which line counts as a call's."""

import json
import sys
import traceback

import pytest

import meshkit
from meshkit.process import stacks
from meshkit.process.origins import Origin, origin_of


@pytest.mark.parametrize(
    ("path", "origin"),
    [
        (meshkit.__file__, Origin.MESHKIT),
        ("<frozen runpy>", Origin.FROZEN),
        (json.__file__, Origin.STANDARD_LIBRARY),
        (pytest.__file__, Origin.INSTALLED_PACKAGE),
        ("/usr/lib/python3/dist-packages/torch/__init__.py", Origin.INSTALLED_PACKAGE),
        ("<stdin>", Origin.NO_FILE),
        ("/home/ada/train.py", Origin.USER),
    ],
)
def test_origins(path, origin):
    assert origin_of(path) is origin


def test_a_recorded_stack_gives_the_call_site_for_the_length_of_a_block():
    frames = [("main.py", 1), ("train.py", 7), (meshkit.__file__, 3)]
    site = stacks.recorded_call_site([traceback.FrameSummary(path, line, "f") for path, line in frames])
    with stacks.called_from(site):
        assert stacks.call_site() == ("train.py", 7)
    assert stacks.call_site() == (__file__, sys._getframe().f_lineno)
