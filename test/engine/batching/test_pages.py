import random

import pytest

from mpk.engine.batching.pages import PagePool

CHUNK = 32


def prefilled(pool, tokens, more=1, scope="", unit=CHUNK):
    """A lease after its prefill, and how many pages it found."""
    lease = pool.lease(tokens, scope, unit)
    cost, before = pool.cost(lease, len(tokens) + more), pool.available
    pool.reuse(lease)
    pool.resize(lease, len(tokens) + more)
    assert before - pool.available == cost
    found = lease.shared
    pool.share(lease, len(tokens))
    return lease, found


def test_only_full_units_with_the_same_past_are_shared():
    pool = PagePool(range(100))
    first, _ = prefilled(pool, [1] * 32 + [2] * 32 + [3] * 31)
    same, found = prefilled(pool, [1] * 32 + [2] * 32 + [3] * 31)
    assert found == 4 and same.pages[:4] == first.pages[:4] and not set(same.pages[4:]) & set(first.pages)
    assert prefilled(pool, [1] * 32 + [9] * 32)[1] == 2
    assert prefilled(pool, [9] * 32 + [2] * 32)[1] == 0
    assert prefilled(pool, [1] * 32, scope="other")[1] == 0
    other_end, _ = prefilled(pool, [1] * 31 + [9])
    assert not set(other_end.pages) & set(first.pages)


def test_unused_pages_go_oldest_first_and_from_the_end():
    pool = PagePool(range(8))
    for tokens in ([1] * 64, [2] * 32):
        pool.release(prefilled(pool, tokens, unit=16)[0])
    assert (pool.available, pool.cached) == (8, 6)
    pool.release(prefilled(pool, [], more=48)[0])
    assert pool.cached == 5
    assert prefilled(pool, [2] * 32, unit=16)[1] == 2 and prefilled(pool, [1] * 64, unit=16)[1] == 3


def test_a_unit_that_has_lost_a_page_is_written_again():
    pool = PagePool(range(4))
    pool.release(prefilled(pool, [1] * 32)[0])
    pool.release(prefilled(pool, [], more=48)[0])
    assert pool.cached == 1 and prefilled(pool, [1] * 32)[1] == 0
    assert (pool.available, pool.cached) == (1, 0)


@pytest.mark.parametrize("unit", [16, CHUNK])
@pytest.mark.parametrize("seed", range(3))
def test_every_page_holds_what_its_leases_wrote_and_comes_back(seed, unit):
    chance, pool, width = random.Random(seed), PagePool(range(5, 35)), unit // 16
    leases, contents, reused = {}, {}, 0
    for _ in range(1500):
        tokens = [token for _ in range(chance.randrange(4)) for token in [chance.randrange(2)] * unit]
        new, positions = pool.lease(tokens, unit=unit), len(tokens) + chance.randrange(1, 50)
        if chance.random() < 0.3 and pool.cost(new, positions) <= pool.available:
            pool.reuse(new)
            pool.resize(new, positions)
            leases[new] = tokens
            contents |= dict.fromkeys(new.pages[new.shared :], new)
        elif leases:
            lease = chance.choice(list(leases))
            if chance.random() < 0.3:
                pool.release(lease)
                del leases[lease]
                continue
            reused -= lease.shared
            if chance.random() < 0.5:
                pool.reuse(lease)
            reused += lease.shared
            if (first := lease.shared) < len(lease.keys):
                contents |= dict.fromkeys(lease.pages[first : first + width], leases[lease][: 16 * first + unit])
                pool.share(lease, 16 * first + unit)
        for lease, tokens in leases.items():
            shared = [tokens[: unit * (page // width + 1)] for page in range(lease.shared)]
            assert [contents[page] for page in lease.pages] == shared + [lease] * (len(lease.pages) - len(shared))
        assert pool.available == pool.size - len({page for lease in leases for page in lease.pages})
    for lease in leases:
        pool.release(lease)
    assert reused and sorted(prefilled(pool, [], more=16 * 30)[0].pages) == list(range(5, 35))
