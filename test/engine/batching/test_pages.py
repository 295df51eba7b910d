import random

import pytest

from mpk.engine.batching.pages import PagePool

CHUNK = 32


def prefilled(pool, tokens, more=1):
    """A reserved lease after its prefill, and how many chunks it found."""
    lease = pool.lease(tokens, len(tokens) + more)
    assert pool.fits(lease)
    pool.reserve(lease)
    found = lease.shared
    while lease.shared < len(lease.keys):
        pool.share(lease)
    return lease, found


def test_only_full_chunks_with_the_same_past_are_shared():
    pool = PagePool(range(100), CHUNK)
    first, _ = prefilled(pool, [1] * 32 + [2] * 32 + [3] * 31)
    same, found = prefilled(pool, [1] * 32 + [2] * 32 + [3] * 31)
    assert found == 2 and same.pages[:4] == first.pages[:4] and not set(same.pages[4:]) & set(first.pages)
    assert prefilled(pool, [1] * 32 + [9] * 32)[1] == 1
    assert prefilled(pool, [9] * 32 + [2] * 32)[1] == 0


def test_unused_chunks_go_oldest_first_and_from_the_end():
    pool = PagePool(range(8), CHUNK)
    for tokens in ([1] * 64, [2] * 32):
        pool.release(prefilled(pool, tokens)[0])
    assert (pool.available, pool.cached) == (8, 6)
    pool.release(prefilled(pool, [], more=48)[0])
    assert pool.cached == 4
    held, found = prefilled(pool, [2] * 32)
    assert found == 1 and prefilled(pool, [1] * 64)[1] == 1
    assert not pool.fits(pool.lease([], 1))
    pool.release(held)
    assert pool.fits(pool.lease([], 48)) and not pool.fits(pool.lease([], 49))


@pytest.mark.parametrize("seed", range(5))
def test_every_page_holds_what_its_leases_wrote_and_comes_back(seed):
    chance, pool = random.Random(seed), PagePool(range(5, 35), CHUNK)
    leases, contents, reused = {}, {}, 0
    for _ in range(1500):
        tokens = [token for _ in range(chance.randrange(4)) for token in [chance.randrange(2)] * CHUNK]
        new = pool.lease(tokens, len(tokens) + chance.randrange(1, 50))
        if chance.random() < 0.3 and pool.fits(new):
            pool.reserve(new)
            leases[new] = tokens
            contents |= dict.fromkeys(new.pages[2 * new.shared :], new)
        elif leases:
            lease = chance.choice(list(leases))
            if chance.random() < 0.3:
                pool.release(lease)
                del leases[lease]
                continue
            reused -= lease.shared
            pool.reuse(lease)
            reused += lease.shared
            if (chunk := lease.shared) < len(lease.keys):
                contents |= dict.fromkeys(lease.pages[2 * chunk : 2 * chunk + 2], leases[lease][: CHUNK * (chunk + 1)])
                pool.share(lease)
        for lease, tokens in leases.items():
            shared = [tokens[: CHUNK * (page // 2 + 1)] for page in range(2 * lease.shared)]
            assert [contents[page] for page in lease.pages] == shared + [lease] * (lease.page_count - len(shared))
        assert pool.available == pool.size - len({page for lease in leases for page in lease.pages})
    for lease in leases:
        pool.release(lease)
    assert reused and sorted(prefilled(pool, [], more=16 * 30)[0].pages) == list(range(5, 35))
