"""mpk-verify-schedule agrees with a brute-force checker on seeded mutations of valid schedules."""

import random
from collections import Counter
from functools import partial

import pytest
from brute_force import fault_in
from small_programs import compiled, load, passes, routed_mlp, stack_of_mlps
from xdsl.dialects.builtin import AffineMapAttr, IntegerAttr, StringAttr, UnitAttr, i64
from xdsl.ir import Block, Region
from xdsl.ir.affine import AffineMap
from xdsl.rewriter import InsertPoint, Rewriter

from mpk.common.errors import Error, ScheduleError
from mpk.dialects import program, sched, task
from mpk.engine.building.kernels import with_rows
from mpk.passes.pipeline import passes_up_to, run_passes, with_options
from mpk.passes.schedule.assign import Schedule
from mpk.passes.schedule.events import Events
from mpk.passes.schedule.use_tags import UseTags
from mpk.passes.schedule.verify import VerifySchedule
from mpk.passes.tensor.shard import Shard
from mpk.passes.tiling.tile import Tile

MUTANTS_OF_EACH = 12
COMPILED = ["gated_mlp", "chain", "residual_layers", "carried_copy", "partly_read", "attention", "decoder"]
DRAWN = 24
WIDTH = 16


def drawn_program(rng):
    """Grids that copy random regions between a few buffers, with more reuse than the compiler would dare."""
    written = ["%x"]

    def view(name, mode, buffer, start, size):
        at = f"at((d0)[s0] -> (0, {start}))"
        return f"{name} = mpk_task.view {mode} {buffer} {at} : memref<1x{size}xf32>\n"

    def grid(label, target):
        size = rng.choice([4, 4, 8, 16])
        text = f"mpk_task.grid @{label} shape([{WIDTH // size}]) {{\n"
        own = f"d0 * {size}"
        for n, source in enumerate(rng.choices(written[-3:], k=rng.randint(1, 2))):
            shapes = [(own, size), (f"{WIDTH - size} - {own}", size), (0, WIDTH), (0, WIDTH), (4, 8), ("s0 * 4", 4)]
            start, length = shapes[0] if source == target else rng.choice(shapes)
            text += view(f"%from{n}", "read", source, start, length)
            text += f"%tile{n} = mpk_tile.load %from{n} : vector<1x{length}xf32>\n"
        written.append(target)
        text += view("%to", "write", target, own, size)
        return text + f"%one = mpk_tile.constant 1.0 : vector<1x{size}xf32>\nmpk_tile.store %one, %to\n}}\n"

    def grids(prefix, most):
        return "".join(grid(f"{prefix}{n}", rng.choice(["%a", "%b", "%c"])) for n in range(rng.randint(1, most)))

    tensor, memory = f"tensor<1x{WIDTH}xf32>", f"memref<1x{WIDTH}xf32>"
    text = f"func.func @main(%input: {tensor}) -> {tensor} {{\n%x = mpk_task.argument %input : {memory}\n"
    text += "".join(f"%{name} = mpk_task.alloc : {memory}\n" for name in ("a", "b", "c", "out"))
    text += grids("before", 3)
    text += f"mpk_task.repeat trips({rng.randint(1, 3)}) {{\n{grids('inside', 3)}}}\n"
    text += grid("last", "%out")
    return program.parse(text + f"%y = mpk_task.result %out : {tensor}\nfunc.return %y : {tensor}\n}}")


def valid_schedules():
    for tags in (False, True):
        for name in COMPILED:
            for workers in (3, 7):
                yield compiled(name, Schedule(workers=workers), UseTags(enabled=tags))
        for seed in range(DRAWN):
            rng = random.Random(seed)
            steps = [Events(coarse=rng.random() < 0.3), Schedule(workers=rng.randint(2, 6)), UseTags(enabled=tags)]
            yield run_passes(drawn_program(rng), steps)


class Mutator:
    """Each method in MUTATIONS makes one change, or raises IndexError if there is nothing of the kind to change."""

    def __init__(self, function, rng):
        self.function, self.rng, self.schedule = function, rng, sched.schedule_of(function)

    def pick(self, kind, wanted=lambda op: True):
        return self.rng.choice([op for op in self.function.walk() if isinstance(op, kind) and wanted(op)])

    def some_of(self, tasks):
        return task.TaskSet.containing(self.rng.sample(tasks, self.rng.randint(1, max(1, len(tasks) - 1))))

    def drop_event(self):
        Rewriter.erase_op(self.pick(task.EventOp))

    def drop_consumers(self):
        event = self.pick(task.EventOp)
        event.consumers = self.some_of(event.consumers.tasks)

    def drop_producers(self):
        event = self.pick(task.EventOp)
        event.producers = self.some_of(event.producers.tasks)
        event.count = IntegerAttr(len(event.producers.tasks), i64)

    def miscount(self):
        event = self.pick(task.EventOp)
        event.count = IntegerAttr(event.count.value.data + self.rng.choice([-1, 1]), i64)

    def add_wait(self):
        grids = self.pick(task.GridOp), self.pick(task.GridOp)
        producers, consumers = (self.some_of(range(grid.count)) for grid in grids)
        ends = {"producer": grids[0].label, "consumer": grids[1].label}
        family = next((op for op in task.events_in(self.function) if op.ends == tuple(ends.values())), None)
        if family is None:
            family = task.EventsOp.of(regions=[Region(Block())], **ends)
            Rewriter.insert_op(family, InsertPoint.before(self.schedule))
            self.schedule.body.block.add_op(sched.SignalOp.of(way="counter", **ends))
        family.body.block.add_op(task.EventOp.of(count=len(producers.tasks), producers=producers, consumers=consumers))

    def swap_order(self):
        kinds = sched.RunOp | sched.RepeatOp
        op = self.pick(kinds, lambda op: isinstance(op.next_op, kinds))
        following = op.next_op
        op.detach()
        Rewriter.insert_op(op, InsertPoint.after(following))

    def move_to_other_workers(self):
        self.pick(sched.RunOp).first = IntegerAttr(self.rng.randrange(self.schedule.workers.value.data), i64)

    def alias_buffer(self):
        old = self.pick(task.AllocOp).buffer
        new = self.pick(task.AllocOp, lambda op: op.buffer is not old and op.buffer.type == old.type).buffer
        old.replace_uses_with_if(new, lambda use: not isinstance(use.operation, sched.TagOp))

    def redirect_view(self):
        view = self.pick(task.ViewOp, lambda op: isinstance(op.buffer.owner, task.AllocOp))
        view.operands = [self.pick(task.AllocOp, lambda op: op.buffer.type == view.buffer.type).buffer]

    def shift_region(self):
        view = self.pick(task.ViewOp, lambda op: isinstance(op.buffer.owner, task.AllocOp) and op.sizes[-1] % 4 == 0)
        at = view.at.data
        column = at.results[-1] + self.rng.choice([-4, 4])
        view.at = AffineMapAttr(AffineMap(at.num_dims, 1, (*at.results[:-1], column)))

    def flip_signal(self):
        signal = self.pick(sched.SignalOp)
        signal.way = StringAttr("tags" if signal.way.data == "counter" else "counter")

    def untag(self):
        Rewriter.erase_op(self.pick(sched.TagOp))

    def tag(self):
        buffer = self.pick(task.AllocOp, lambda op: op.buffer not in self.schedule.tagged).buffer
        Rewriter.insert_op(sched.TagOp.of([buffer]), InsertPoint.at_start(self.schedule.body.block))

    def trust_tags(self):
        """Tags all that can be, and takes one counter away: the cases that turn on what a tag does not show."""
        for op in list(self.function.body.ops):
            if isinstance(op, task.AllocOp) and all(isinstance(use.operation, task.ViewOp) for use in op.buffer.uses):
                Rewriter.insert_op(sched.TagOp.of([op.buffer]), InsertPoint.at_start(self.schedule.body.block))
        self.pick(sched.SignalOp, lambda op: op.way.data == "counter").way = StringAttr("tags")

    MUTATIONS = (
        *(drop_event, drop_consumers, drop_producers, miscount, add_wait, swap_order, move_to_other_workers),
        *(alias_buffer, redirect_view, shift_region, flip_signal, untag, tag, trust_tags),
    )


def mutant_of(module, rng, kind=Mutator):
    while True:
        mutant, mutations = module.clone(), rng.choices(kind.MUTATIONS, k=rng.choice([1, 1, 2, 3]))
        try:
            for mutate in mutations:
                mutate(kind(program.entry_of(mutant), rng))
            program.verify(mutant)
        except (IndexError, Error):  # the dialects refuse some changes before any schedule is looked at
            continue
        if not mutant.is_structurally_equivalent(module):
            return mutant, [mutate.__name__ for mutate in mutations]


def verifier_error(module):
    try:
        VerifySchedule().apply(program.new_context(), module)
    except ScheduleError as error:
        return str(error)
    return None


@pytest.fixture(scope="module")
def schedules():
    return list(valid_schedules())


def test_what_the_passes_make_is_safe(schedules):
    for module in schedules:
        assert (verifier_error(module), fault_in(program.entry_of(module))) == (None, None), str(module)


def test_the_verdict_on_mutants_is_that_of_brute_force(schedules):
    faults, kinds, refused = Counter(), Counter(), set()
    for seed in range(len(schedules) * MUTANTS_OF_EACH):
        mutant, mutations = mutant_of(schedules[seed % len(schedules)], random.Random(seed))
        function = program.entry_of(mutant)
        fault, message = fault_in(function), verifier_error(mutant)
        assert (fault is None) == (message is None), f"seed {seed}, {mutations}: {fault}; {message}\n{mutant}"
        faults[fault] += 1
        kinds[bool(sched.schedule_of(function).tagged), fault is None] += 1
        refused.update(mutations if fault and len(mutations) == 1 else ())
    assert faults.total() >= 500
    assert len(kinds) == 4 and min(kinds.values()) >= 100, "valid and invalid, with counters and with tags"
    assert faults.keys() == {None, "race", "deadlock", "count", "unwritten", "bounds", "tags"}
    assert refused >= {"drop_event", "miscount", "swap_order", "alias_buffer", "untag"}


def test_an_accepted_dynamic_schedule_is_safe_whoever_claims_its_tasks(schedules):
    verdicts = Counter()
    for seed in range(4 * len(schedules)):
        rng = random.Random(seed)
        mutant, mutations = mutant_of(schedules[seed % len(schedules)], rng)
        function = program.entry_of(mutant)
        static = verifier_error(mutant) is None
        for run in sched.schedule_of(function).runs:
            run.dynamic = UnitAttr() if rng.random() < 0.4 else None
        verdicts[static, accepted := verifier_error(mutant) is None] += 1
        for spread in (1, 2, 7, 7) if accepted else ():
            assert fault_in(function, partial(rng.randrange, spread)) is None, f"seed {seed}, {mutations}\n{mutant}"
    assert verdicts[True, True] >= 50 and verdicts[True, False] >= 5, verdicts


LONG_DECODER = """
func.func @main(%tokens: tensor<?xi32>, %positions: tensor<?xi32>, %slots: tensor<?xi32>)
    -> (tensor<?x16xf32>, tensor<?xi32>) {
  %embeddings = mpk.weight ["embed.weight"] : tensor<16x2048xbf16>
  %x = mpk.gather %embeddings, %tokens : tensor<?x2048xbf16>
  %w_down = mpk.weight ["down.weight"] : tensor<64x2048xbf16>
  %down = mpk.linear %x, %w_down : tensor<?x64xbf16>
  %w_head = mpk.weight ["head.weight"] : tensor<16x64xbf16>
  %logits = mpk.linear %down, %w_head : tensor<?x16xf32>
  %chosen = mpk.argmax %logits : tensor<?xi32>
  func.return %logits, %chosen : tensor<?x16xf32>, tensor<?xi32>
}
mpk_loop.serve {
  mpk_loop.phase {
    %batch = mpk_loop.batch : !mpk_loop.batch
    %logits, %likeliest = mpk_loop.call @main %batch : tensor<?x16xf32>, tensor<?xi32>
    mpk_loop.meet
    mpk_loop.commit %batch, %likeliest
  }
}"""
WIDE_PROGRAMS = {
    "segment_attention": lambda: with_rows(load("decoder"), 4, requests=2),
    "split_sums": lambda: with_rows(program.parse(LONG_DECODER), 2),
    "grouped_experts": lambda: program.parse(routed_mlp(2, 64, 64, gated=True)),
}


@pytest.mark.parametrize("feature", WIDE_PROGRAMS)
def test_the_verdict_on_wide_steps_is_that_of_brute_force(feature):
    module, faults = (
        run_passes(WIDE_PROGRAMS[feature](), passes(Tile(workers=4, stripes=2, wide=True), Schedule(workers=3))),
        Counter(),
    )
    assert feature in str(module) and fault_in(program.entry_of(module)) is None
    for seed in range(48):
        mutant, mutations = mutant_of(module, random.Random(seed))
        fault, message = fault_in(program.entry_of(mutant)), verifier_error(mutant)
        assert (fault is None) == (message is None), f"seed {seed}, {mutations}: {fault}; {message}\n{mutant}"
        faults[fault] += 1
    assert min(faults[None], faults["race"], faults["tags"]) >= 3, faults


def sharded_mlps(ranks, *options):
    """Three layers with one all-reduce each, so a rank that is ahead could overwrite what another has yet to read."""
    module = stack_of_mlps(layers=3, rows=1, width=16, inner=48)
    return run_passes(module, with_options(passes_up_to("sched"), [Shard(ranks), Tile(workers=2), *options]))


class RankMutator(Mutator):
    def stay_within_the_rank(self):
        family = self.pick(task.EventsOp, lambda op: op.remote)
        family.remote = self.pick(sched.SignalOp, lambda op: op.ends == family.ends).scheduler = None

    def dismiss_scheduler(self):
        self.pick(sched.SignalOp, lambda op: op.scheduler is not None).scheduler = None

    def flip_signal(self):
        signal = self.pick(sched.SignalOp)
        remote = self.pick(task.EventsOp, lambda op: op.ends == signal.ends).remote
        signal.way = StringAttr("tags" if signal.way.data == "counter" else "counter")
        signal.scheduler = IntegerAttr(0, i64) if remote and signal.way.data == "counter" else None

    MUTATIONS = (
        *(change for change in Mutator.MUTATIONS if change not in (Mutator.flip_signal, Mutator.trust_tags)),
        *(stay_within_the_rank, stay_within_the_rank, dismiss_scheduler, flip_signal, flip_signal),
    )


def test_the_verdict_across_ranks_is_that_of_brute_force():
    faults = Counter()
    for ranks, tags in [(2, False), (2, True), (3, True)]:
        module = sharded_mlps(ranks, Schedule(workers=3, remote_schedulers=ranks - 1), UseTags(enabled=tags))
        assert fault_in(program.entry_of(module)) is None
        for seed in range(36):
            mutant, mutations = mutant_of(module, random.Random(seed), RankMutator)
            fault, message = fault_in(program.entry_of(mutant)), verifier_error(mutant)
            cautious = fault is None and "which is run later" in str(message)
            assert (fault is None) == (message is None) or cautious, f"{mutations}: {fault}; {message}\n{mutant}"
            faults[fault] += 1
    assert faults.keys() >= {None, "race", "deadlock", "unserved"} and faults[None] >= 15, faults


@pytest.mark.parametrize(
    ("tags", "ends", "message"),
    [
        (True, ("all_reduce", "down"), r"of rank (.): .* trip 0 on rank \1 reads it and .* trip 1 on rank . puts it"),
        (False, ("down", "all_reduce"), r"of rank (.): .* on rank . puts it and .* on rank \1 reads it"),
    ],
)
def test_an_event_that_stays_within_its_rank_leaves_a_race(tags, ends, message):
    module = sharded_mlps(2, UseTags(enabled=tags))
    for op in module.walk():
        if isinstance(op, task.EventsOp | sched.SignalOp) and op.ends == ends:
            del op.properties["remote" if isinstance(op, task.EventsOp) else "scheduler"]
    with pytest.raises(ScheduleError, match=f"race on .*{message}"):
        VerifySchedule().apply(program.new_context(), module)
