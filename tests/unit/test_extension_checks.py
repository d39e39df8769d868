"""Whatever the extension is given, it does its work or raises. The engine's objects here are stand-ins."""

import importlib.util
import shutil
from array import array
from contextlib import suppress
from operator import attrgetter
from types import SimpleNamespace

import pytest

from otel_llm_inference import native
from otel_llm_inference.capture.input_dump import InputDump
from otel_llm_inference.capture.scheduler import paging, table_listing
from otel_llm_inference.capture.scheduler.scheduling import SchedulerRecorder
from otel_llm_inference.capture.server.hand_on import Streams
from otel_llm_inference.capture.worker.execution import WorkerSteps
from otel_llm_inference.dump.queue import Sender
from otel_llm_inference.engines.vllm import dump
from otel_llm_inference.engines.vllm.core.watch import Watch
from otel_llm_inference.engines.vllm.kv_cache.cache import CacheWatch
from otel_llm_inference.engines.vllm.kv_cache.pool import PoolCount
from otel_llm_inference.engines.vllm.workers.graphs import Graphs
from otel_llm_inference.patching.guard import Guard
from otel_llm_inference.settings import Settings
from support.in_memory import journal_here

pytestmark = pytest.mark.skipif(native.extension is None, reason="there is no extension")
UNSET = object()


def odd_values():
    released = memoryview(bytearray(64))
    released.release()
    numbers = None, True, 0, -1, 2**63 - 1, -(2**63), 2**70, 1.5
    containers = (), (0, 0), (4, 0), (-4, 1), ("a", "b"), [], [None], [(1, 2)], ["x"] * 99, {}, {"r": None}, set()
    buffers = b"", bytearray(), memoryview(b"x" * 64), memoryview(bytearray(3)), released
    return [UNSET, object(), "x" * 2000, frozenset(), *numbers, *containers, *buffers]


def made(kind, **slots):
    new = kind.__new__(kind)
    for name, value in slots.items():
        setattr(new, name, value)
    return new


class Holder(SimpleNamespace):
    __hash__ = object.__hash__


@pytest.fixture
def fresh(tmp_path):
    """A second copy of the extension, with nothing bound."""
    spec = importlib.util.spec_from_file_location("_speedups", shutil.copy(native.extension.__file__, tmp_path))
    with journal_here(Settings()):
        yield importlib.util.module_from_spec(spec)


class World:
    """The objects of one ordinary step, bound to twins that only note that they were called."""

    def __init__(self, extension):
        self.extension, self.handed_over = extension, []
        self._make_engine()
        self._make_ours()
        self.table, self.words, self.ring = self.cache.first_table, self.sender.words, self.sender.ring
        twin = lambda *arguments: self.handed_over.append(arguments)  # noqa: E731
        guards, key = (self.guard, self.guard), id(self.scheduler)
        self.bindings = {
            "bind_steps": (WorkerSteps, 41, twin, twin),
            "bind_worker": (self.by_id(self.steps), self.guard, (twin,) * 4),
            "bind_scheduler": (
                (Watch, CacheWatch, PoolCount),
                (self.by_id(self.watch), self.by_id(self.pool), *guards, self.record, b"key", bytes(768), 255),
                table_listing.MAX_CHANGE_IDS,
                tuple(range(9)),
                (twin,) * 5,
            ),
            "bind_results": (Watch, self.by_id(self.watch), 86, (twin,) * 2),
            "bind_runner": (Graphs, self.by_id(self.graphs), (twin,) * 2),
            "bind_paging": (paging.PagingRecorder, tuple(range(4)), (twin,) * 3),
            "bind_server": (Streams, {key: self.streams}, 1, twin, self.record),
            "bind_dump": (
                (dump._Watch, InputDump, Sender),
                ({key: self.dumping}, dump._admission, "", attrgetter("top_k"), attrgetter("resumable", "resumable")),
                (twin,) * 6,
            ),
            "bind_collecting": (self.record, 0),
        }

    def by_id(self, value):
        return {id(self.scheduler): value}

    def record(self, *events):
        self.recorded += events

    def _make_engine(self):
        self.sampling = Holder(top_k=1, ignore_eos=False, min_tokens=0)
        self.request = Holder(request_id="r", num_prompt_tokens=8, num_tokens=8, num_computed_tokens=8, max_tokens=1)
        vars(self.request).update(num_output_tokens=1, block_hashes=[b"a", b"b"], pooling_params=None, resumable=False)
        self.request.priority, self.request.kv_transfer_params = 0, None
        vars(self.request).update(cache_salt=None, lora_request=None, mm_features=[], shared_prefix_boundary=0)
        vars(self.request).update(
            prompt_token_ids=array("i", [1] * 99), sampling_params=self.sampling, get_finished_reason=str
        )
        vars(self.request).update(status=1, is_finished=bool, drop_stale_output=True, num_stale_output_tokens=0)
        self.result = Holder(req_ids=["r"], sampled_token_ids=[[5, 6]], num_drafted_tokens_per_req=[3])
        self.result.num_nans_in_logits = {"r": 0}
        self.drafted = Holder(scheduled_spec_decode_tokens={"r": [6, 7, 8]})
        self.block = Holder(block_id=3, ref_cnt=0, block_hash=b"a")
        self.scheduler = Holder(running=[1], requests={"q": 1}, failed_recving_kv_req_ids=set())
        self.size = Holder(cg_mode=Ellipsis, num_reqs=2, num_tokens=16)
        self.scheduler.worker = self.scheduler
        self.new = Holder(req_id="r", block_ids=([1, 2],), num_computed_tokens=0)
        self.running = Holder(req_ids=["q"], new_block_ids=[([4],)], num_computed_tokens=[1], resumed_req_ids=set())
        self.output = Holder(num_scheduled_tokens={"q": 1, "r": 8}, total_num_scheduled_tokens=9)
        vars(self.output).update(scheduled_new_reqs=[self.new], scheduled_cached_reqs=self.running)
        self.output.scheduled_spec_decode_tokens, self.output.scheduled_encoder_inputs = {}, {}
        self.blocks = [1, 2]
        self.answer = Holder(request_id="r", new_token_ids=[5])

    def _make_ours(self):
        self.recorded = []
        self.guard = made(Guard, name="g", state="active", stopped=False, failures_in_a_row=1)
        self.pool = made(PoolCount, is_cached=bytearray(8), cached=0, suspects=[], usable=7, reserved=1)
        self.pool.queue = Holder(num_free_blocks=4)
        self.cache = made(CacheWatch, pool=self.pool, freed=[], holders={"q"}, first_table={"q": [], "r": []})
        self.cache.has_connector, self.cache.host = True, None
        self.graphs = made(Graphs, uses={(id(Ellipsis), 2, 16): ("full", "batch=2 tokens=16")})
        self.watch = made(Watch, cache=self.cache, ended=[], prefilling=set(), needs_review=False, passed_over=())
        SchedulerRecorder.__init__(self.watch, "engine")
        self.watch.hashing, self.watch.next_fill, self.watch.live = (4, 1), 2**62, 1
        self.watch.plain_options = {"top_k": 1}
        self.steps, self.streams = WorkerSteps("engine", 0), Streams("engine")
        self.steps.is_warming, self.streams.last = False, {"r": 1}
        self.paged = paging.PagingRecorder("engine", 4, paging.RequestReaders(str, len, len, bool), True)
        self.paged.requests, self.paged.running, self.paged.live = {"r": "r"}, {"r"}, 1
        self.sender = made(Sender, is_open=True, words=memoryview(array("Q", [0, 0])), ring=memoryview(bytearray(4096)))
        self.dump = made(InputDump, id="d", lost=0, sender=self.sender, to_restate=set())
        self.dumping = made(dump._Watch, dump=self.dump, instance="i", scheduled=0, completed=0, ended=[])
        self.dumping.is_updating = self.dumping.has_had_sessions = False

    def bind(self):
        self.extension.bind_guard(Guard)
        for name, arguments in self.bindings.items():
            getattr(self.extension, name)(*arguments)
        return self

    def calls(self):
        """Each reader's name and arguments, with what the engine does between them."""
        scheduler, request, output = self.scheduler, self.request, self.output
        by_client = {0: Holder(outputs=[self.answer])}
        yield "dump_request", (scheduler, request)
        scheduler.requests = {"q": 1, "r": request}
        yield "added", (0, scheduler, request, None, None)
        yield "restate_dump", (scheduler, None)
        yield "scheduled", (0, scheduler, None, output, None)
        yield "dump_step", (self.dumping, scheduler, None, output, None)
        yield "begin_step", (scheduler, output)
        yield "warm_batch", (scheduler, output)
        yield "graph_chosen", (0, scheduler, (2, 9), (self.size, None), None)
        yield "executed", (True, scheduler, output, None, None)
        yield "resume_step", (scheduler, None)
        yield "worker_in_step", ()
        yield "sampled", (True, scheduler, None, None, None)
        yield "enter_step", (self.steps, 1)
        yield "leave_step", (self.steps, True, None)
        yield "await_output", (scheduler, output)
        yield "count_drafts", (scheduler, (self.drafted, self.result))
        yield "count_drafts", (scheduler, (self.drafted, self.result))
        yield "find_nans", (scheduler, (self.drafted, self.result))
        yield "freeing", (scheduler, request)
        yield "dump_end", (scheduler, request)
        yield "suspect", (scheduler, [self.block])
        scheduler.requests = {"q": 1}
        self.table.pop("r")
        yield "updated", (0, scheduler, output, by_client, None)
        yield "dump_output", (self.dumping, scheduler, output, by_client, None)
        yield "dump_failure", (0, scheduler, None, None, None)
        yield "take_up", (scheduler, [self.answer])
        yield "handed_on", (self.streams, scheduler, None, None, None)
        yield "decode", (self.paged, ["r"], 1, 0)
        yield "complete", (self.paged, 0, None, True)
        yield "report", (self.paged, False, False, (1, 2, 3))
        yield "changed_tables", ({"r": self.blocks, "s": []}, {"r": (self.blocks, slice(1, None), [2]), "gone": None})
        yield "collecting", ("stop", {})
        yield "chained", (b"x" * 16, 8, 0, b"key", 255)
        yield "sample_windows", (array("i", [7] * 5000), 0, b"key", bytes(768))
        yield "put_message", (self.words, self.ring, b"message")

    def play(self, change=lambda name, arguments: arguments):
        """Return the names of the readers that raised."""
        failed = []
        for name, arguments in self.calls():
            try:
                getattr(self.extension, name)(*change(name, arguments))
            except SystemError as error:  # the C returned both a result and an exception, or neither
                pytest.fail(f"{name}: {error}")
            except Exception:
                failed.append(name)
        return failed


def test_the_undamaged_step_is_all_done_in_c(fresh):
    """So the damage in the other tests reaches the code that reads each value."""
    world = World(fresh).bind()
    assert (world.play(), world.handed_over) == ([], [])
    assert (world.watch.completed_steps, world.pool.cached, world.steps.step, world.dumping.completed) == (1, 1, 2, 1)


def attributes_of(holder):
    slots = (name for kind in type(holder).__mro__ for name in getattr(kind, "__slots__", ()) if name != "__weakref__")
    return [*getattr(holder, "__dict__", ()), *slots]


OURS = "watch cache pool guard steps streams paged sender dump dumping graphs"
ENGINES = "request block scheduler new running output answer sampling result drafted size"


@pytest.mark.parametrize("owner", [*OURS.split(), *ENGINES.split()])
def test_any_attribute_may_be_unset_or_hold_anything(fresh, owner):
    noticed = 0
    for name in attributes_of(getattr(World(fresh), owner)):
        for value in odd_values():
            holder = getattr(world := World(fresh).bind(), owner)
            with suppress(AttributeError):
                delattr(holder, name) if value is UNSET else setattr(holder, name, value)
            noticed += bool(world.play() or world.handed_over)
    assert noticed


@pytest.mark.parametrize("hashing", [(0, 1), (4, 0), (-4, 1), (4,), [4, 1]])
def test_a_size_or_stride_that_cannot_be_is_left_to_the_twin(fresh, hashing):
    world = World(fresh).bind()
    world.watch.hashing = hashing
    world.play()
    assert (0, world.scheduler, None, world.output, None) in world.handed_over


def test_a_table_too_long_for_a_record_is_left_to_the_twin(fresh):
    world = World(fresh).bind()
    world.new.block_ids = ([1] * (table_listing.MAX_CHANGE_IDS + 1),)
    world.play()
    assert (0, world.scheduler, None, world.output, None) in world.handed_over


def test_a_slot_may_change_in_the_middle_of_a_reader(fresh):
    """The engine's properties run Python, and so do other threads."""
    world = World(fresh).bind()

    class Block:
        block_id, ref_cnt = 3, 0

        @property
        def block_hash(self):
            world.pool.suspects = world.pool.is_cached = world.cache.pool = world.watch.cache = None
            world.watch.unwritten = world.watch.gauges = None
            return b"a"

    world.pool.suspects += [Block(), Block()]
    assert "scheduled" not in world.play()
    assert world.pool.cached == 1


def test_any_argument_may_be_anything(fresh):
    failed = set()
    for reader, arguments in list(World(fresh).calls()):
        for at in range(len(arguments)):
            for value in odd_values():

                def change(name, given, reader=reader, at=at, value=value):
                    return (*given[:at], value, *given[at + 1 :]) if name == reader else given

                failed.update(World(fresh).bind().play(change))
    assert {"enter_step", "handed_on", "chained", "put_message"} <= failed


def test_any_part_of_a_tables_copy_may_be_anything(fresh):
    table, outcomes = [1, 2], set()
    for value in [*odd_values(), slice(None), slice(-1, None), slice(9, None), slice(2**70, None), [1.0], [2]]:
        for copy in [value, *replacements((table, slice(1, None), [2]), value)]:
            try:
                outcomes.add(len(fresh.changed_tables({"r": table}, {"r": copy})))
            except (TypeError, OverflowError):
                outcomes.add("refused")
    assert outcomes == {0, 1, "refused"}


def test_a_reader_that_is_not_bound_raises(fresh):
    world = World(fresh)
    unbound = {"worker_in_step", "changed_tables", "chained", "sample_windows", "put_message"}
    assert {name for name, _ in World(fresh).calls()} - {*world.play()} == unbound


def replacements(arguments, value):
    for at, each in enumerate(arguments):
        for changed in [value, *(replacements(each, value) if type(each) is tuple else ())]:
            yield (*arguments[:at], changed, *arguments[at + 1 :])


def test_a_binding_with_anything_in_any_place_is_refused_or_safe(fresh):
    refused = set()
    for name, arguments in World(fresh).bindings.items():
        for value in [*odd_values(), Guard]:
            for at in range(len([*replacements(arguments, value)])):
                world = World(fresh).bind()
                try:
                    getattr(fresh, name)(*[*replacements(world.bindings[name], value)][at])
                except (TypeError, ValueError, OverflowError, AttributeError):
                    refused.add(name)
                world.play()
    assert refused == world.bindings.keys()


def test_a_class_must_own_its_slots(fresh):
    borrowed = type("Borrowed", (), {name: getattr(Guard, name) for name in Guard.__slots__})
    with pytest.raises(TypeError, match="has no slot state"):
        fresh.bind_guard(borrowed)


def test_a_key_must_fit(fresh):
    world = World(fresh).bind()
    kinds, objects, *rest = world.bindings["bind_scheduler"]
    with pytest.raises(ValueError, match="a key has at most 64 bytes"):
        fresh.bind_scheduler(kinds, (*objects[:5], b"k" * 200, bytes(768), 255), *rest)


def test_what_is_found_by_id_must_be_of_its_class(fresh):
    world = World(fresh)
    tables = [each for arguments in world.bindings.values() for each in arguments]
    tables += [*world.bindings["bind_scheduler"][1], *world.bindings["bind_dump"][1]]
    for table in (each for each in tables if type(each) is dict):
        table[id(world.scheduler)] = object()
    assert {"begin_step", "resume_step", "await_output"} <= {*world.bind().play()}
    assert len(world.handed_over) == 15  # the other readers that look one up, two that end a step, and the warm-up's


def test_a_method_needs_a_guard_and_survives_a_damaged_one(fresh):
    guard = World(fresh).bind().guard
    with pytest.raises(TypeError, match="a Guard was expected"):
        fresh.Method(abs, abs, None, None, object(), None)
    method = fresh.Method(abs, abs, None, fresh.dump_failure, guard, None)
    for name in "failures_in_a_row", "state", "stopped":
        delattr(guard, name)
        assert method(-2) == 2
