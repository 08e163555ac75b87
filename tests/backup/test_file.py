"""A file that is not whole is refused, and changes nothing."""

import random

import pytest

from ce_gateway import ConfigError
from ce_gateway.backup import file
from tests.support.backups import back_up, restore, same_place

ROWS = [[(b"space/\xed\xb2\x80", b"\x00\xff", None), (b"space/b", b"", 2**40)], [(b"s/c", b"1", 0)]]


def read(path):
    with file.reading(path) as (_, pages):
        return list(pages)


@pytest.fixture
async def saved(tmp_path):
    async def pages():
        for rows in (ROWS[0], [], ROWS[1]):
            yield rows

    await file.write(path := tmp_path / "one.backup", pages())
    assert read(path) == ROWS
    return path


def test_a_file_that_is_cut_anywhere_is_refused(saved):
    whole = saved.read_bytes()
    for size in range(len(whole)):
        saved.write_bytes(whole[:size])
        with pytest.raises(ConfigError, match=r"cut short|not a backup"):
            read(saved)


def test_no_changed_byte_changes_what_is_read(saved):
    whole, chance, refused = saved.read_bytes(), random.Random(1), 0
    for at in range(len(whole)):
        changed = bytearray(whole)
        changed[at] ^= chance.randrange(1, 256)
        saved.write_bytes(changed)
        try:
            assert read(saved) == ROWS  # gzip's own header has a few bytes that mean nothing.
        except ConfigError:
            refused += 1
    assert refused >= len(whole) - 8


@pytest.mark.parametrize(
    ("change", "says"),
    [
        (lambda whole: whole.replace(b"backup 1", b"backup 2"), "format 2.*upgrade"),
        (lambda whole: whole.replace(b"\n", b"\r\n"), "changed as if text"),
        (lambda whole: whole + whole, "damaged"),
    ],
)
def test_the_message_names_the_cause(saved, change, says):
    saved.write_bytes(change(saved.read_bytes()))
    with pytest.raises(ConfigError, match=says):
        read(saved)


async def test_a_backup_that_fails_leaves_no_file(tmp_path):
    async def pages():
        yield ROWS[0]
        raise ConfigError("the store went away")

    with pytest.raises(ConfigError):
        await file.write(tmp_path / "one.backup", pages())
    assert not list(tmp_path.iterdir())


async def test_a_cut_file_leaves_the_store_as_it_was(shop, tmp_path):
    seller = await shop()
    key = await seller.key("5")
    saved = await back_up(seller.gateway, tmp_path / "one.backup")
    saved.write_bytes(saved.read_bytes()[:-1])
    await seller.get(key)
    await seller.charges()
    with pytest.raises(ConfigError, match="cut short"):
        await restore(seller.gateway, saved)
    assert await (await shop(**same_place(seller.gateway))).balance(key) == 4.75
