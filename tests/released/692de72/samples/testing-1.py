from hypothesis import given, settings

from ddpffi.testing import Guarded, RankPool, assert_same, random_tensor, strategies

with RankPool(3) as pool:

    @settings(max_examples=20, deadline=None, database=None)
    @given(strategies.dtypes(), strategies.shapes(), strategies.layouts())
    def test_broadcast(dtype, shape, layout):
        def on_each_rank(group):
            guarded = Guarded(random_tensor(shape, dtype, seed=group.rank), layout)
            group.broadcast(guarded.tensor, src=1)
            assert_same(guarded.values(), random_tensor(shape, dtype, seed=1))

        pool.run(on_each_rank)

    test_broadcast()
