import os
from unittest import mock

import pytest
from embedding import ROOT, library_variables, make


@pytest.fixture(scope="package")
def built():
    """Builds the suite's ranks, and sets the variables through which they find the library."""
    make(ROOT / "bindings")
    with mock.patch.dict(os.environ, library_variables()):
        yield
