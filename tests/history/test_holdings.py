import pytest
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from bicrcl.history.holdings import derived


@pytest.mark.parametrize("length", [16, 64])
@pytest.mark.parametrize("key", [b"", bytes(range(16))])
def test_keys_are_derived_by_hkdf(key, length):
    expected = HKDF(SHA256(), length, salt=None, info=b"bicrcl ledger rows").derive(key)
    assert derived(key, b"rows", length) == expected
