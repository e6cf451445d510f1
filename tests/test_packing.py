import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from samples import family_of
from vlmexp.attention import tree
from vlmexp.batch import Example
from vlmexp.data.packing import OVERSIZE_ALLOWANCE, pack
from vlmexp.images import ImageRef

IMAGE, IMAGE_LENGTH = 9, 5


def example(items):
    """Numbers are tokens and letters are images. The last two tokens are targets."""
    items = [0, *items, 1, 2]
    tokens = np.array([IMAGE if isinstance(item, str) else item for item in items])
    repeats = np.where(tokens == IMAGE, IMAGE_LENGTH, 1)
    images = tuple(ImageRef(item, (1, 1), b"") for item in items if isinstance(item, str))
    starts = (np.cumsum(repeats) - repeats)[tokens == IMAGE]
    return Example(None, images, tuple(starts.tolist()), tokens, repeats, np.arange(len(items)) >= len(items) - 2)


forests = st.lists(st.lists(st.sampled_from([1, 2, 3, "a", "b"]), max_size=6).map(example), min_size=1, max_size=9)


@pytest.fixture(scope="module")
def family(tiny):
    return family_of(tiny())


@given(examples=forests, budget=st.integers(1, 80), share=st.booleans())
def test_each_row_sees_exactly_its_own_past(family, examples, budget, share):
    batches = pack(examples, family, budget, share)
    assert sorted(map(id, examples)) == sorted(id(e) for batch in batches for e in batch.examples)
    for batch in batches:
        assert len(batch.ids) <= max(budget, max(map(len, batch.examples)) * (1 + OVERSIZE_ALLOWANCE))
        picture_at = dict(zip(np.flatnonzero(batch.ids == IMAGE)[::IMAGE_LENGTH], batch.images, strict=True))
        keys = np.arange(len(batch.ids))
        for row, (one, path) in enumerate(zip(batch.examples, batch.paths, strict=True)):
            assert batch.ids[path].tolist() == one.ids[:-1].tolist()
            assert batch.positions[path].tolist() == batch.depth[path].tolist() == list(range(len(path)))
            assert tuple(picture_at[path[start]] for start in one.image_starts) == one.images
            assert batch.sources[2 * row : 2 * row + 2].tolist() == path[-2:].tolist()
            assert batch.targets[2 * row : 2 * row + 2].tolist() == [1, 2]
            for depth, query in enumerate(path):
                assert keys[(keys <= query) & (query < batch.subtree_end)].tolist() == path[: depth + 1].tolist()


@given(examples=forests)
def test_every_distinct_prefix_is_stored_once(family, examples):
    def prefixes(one):
        keyed = one.ids[:-1].astype(object)
        keyed[list(one.image_starts)] = [image.digest for image in one.images]
        return {tuple(keyed[: end + 1]) for end in range(len(keyed))}

    (shared,), (separate,) = (pack(examples, family, 10**6, share) for share in (True, False))
    assert len(shared.ids) == len(set().union(*map(prefixes, examples)))
    assert len(separate.ids) == sum(len(one) - 1 for one in examples)


def test_the_rows_of_an_image_move_to_the_next_batch_together(family):
    batches = pack([example([image, question]) for image in "ab" for question in (1, 2, 3)], family, 20)
    assert [len(batch.images) for batch in batches] == [1, 1]


def test_rows_longer_than_the_budget_still_share_their_prefix(family):
    (batch,) = pack([example(["a"] * 20 + [question]) for question in (1, 2, 3)], family, 50)
    assert len(batch.examples) == 3


@given(examples=forests, call_cost=st.sampled_from([0, 30, 10**6]), window=st.sampled_from([None, 1, 4]))
def test_tree_attention_equals_attention_on_each_row(family, examples, call_cost, window):
    (batch,) = pack(examples, family, 10**6)
    query, key, value = (torch.randn(1, heads, len(batch.ids), 4) for heads in (4, 2, 2))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(tree.CALL_COST, "cpu", call_cost)
        output = tree.TreeAttention(batch)(None, query, key, value, window)
    for path in batch.paths:
        mask = torch.ones(len(path), len(path), dtype=torch.bool).tril().triu(1 - (window or len(path)))
        alone = scaled_dot_product_attention(*(t[:, :, path] for t in (query, key, value)), mask, enable_gqa=True)
        torch.testing.assert_close(output[:, path], alone.transpose(1, 2))


def test_a_shared_opening_does_not_make_attention_quadratic_in_the_batch(family):
    (batch,) = pack([example([3] * 40 + [str(n)] * 20) for n in range(30)], family, 10**6)
    blocks = tree.split_blocks(batch.subtree_end, batch.depth, tree.CALL_COST["cpu"])
    assert sum(len(block.queries) * len(block.keys) for block in blocks) < len(batch.ids) ** 2 / 15
