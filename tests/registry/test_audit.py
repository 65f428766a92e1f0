"""The log itself: its order under racing writers, its index, and what tampering it reveals."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from fusery.errors import IntegrityError, UnavailableError
from fusery.service import calls
from fusery_registry.access.actor import Actor
from fusery_registry.audit import Subject, index
from fusery_registry.audit.snapshot import CHECKPOINT, entry_key
from fusery_registry.registry import Registry
from fusery_registry.service import RegistryService
from fusery_registry.stores import DirectoryStore, MemoryStore, open_store
from fusery_registry.upkeep import verifying

KERNELS = [hashlib.sha256(bytes([number])).hexdigest() for number in range(2)]


def service_of(store):
    return RegistryService(Registry(store, None)).acting_for(Actor("ada"))


def fill(service, count):
    for number in range(count):
        service.registry.audit.record("tune", "ada", {"kernel": KERNELS[number % 2]})


def numbers(service, **query):
    return [entry["number"] for entry in service.ask(calls.GetHistory(**query))["entries"]]


def problems(service):
    return " ".join(each["problem"] for each in service.ask(calls.Verify())["problems"])


@pytest.fixture
def service():
    made = service_of(MemoryStore())
    fill(made, 5)
    assert not problems(made)
    return made


@pytest.mark.parametrize("kind", ["directory", "s3"])
def test_racing_writers_make_one_chain(kind, request, tmp_path):
    s3 = kind == "s3"
    store = open_store(request.getfixturevalue("bucket")) if s3 else DirectoryStore(tmp_path, False)
    with ThreadPoolExecutor(4) as writers:
        list(writers.map(lambda _: fill(service_of(store), 2), range(4)))
    service = service_of(store)
    assert numbers(service) == numbers(service, action="tune") == list(range(8, 0, -1))
    assert len(numbers(service, kernel=KERNELS[0])) == 4 and not problems(service)


def test_pages_follow_each_other_across_the_folders_of_the_index(tmp_path):
    store, subject = DirectoryStore(tmp_path, False), Subject("kernel", KERNELS[0])
    store.mark(map(subject.key, [1, 999, 1000, 1001, 2_000_000]))
    assert list(subject.numbers(store, 10**7)) == [2_000_000, 1001, 1000, 999, 1]
    assert list(subject.numbers(store, 1001)) == [1000, 999, 1]


def test_history_is_paged_and_can_start_at_a_time(service):
    first = service.ask(calls.GetHistory(kernel=KERNELS[0][:12], limit=2))
    assert [entry["number"] for entry in first["entries"]] == [5, 3]
    last = service.ask(calls.GetHistory(kernel=KERNELS[0], limit=1, before=first["next"]))
    assert (last["entries"][0]["number"], last["next"]) == (1, None)
    assert numbers(service, at=first["entries"][1]["time"]) == [3, 2, 1]
    assert numbers(service, at=0) == numbers(service, kernel=KERNELS[0][:12] + "f" * 52) == []


def test_a_query_reads_no_more_of_a_longer_log(service, monkeypatch):
    store, read = service.registry.store, []
    plain = store.get
    monkeypatch.setattr(store, "get", lambda key: read.append(key) or plain(key))

    def cost():
        read.clear()
        service.ask(calls.GetHistory(kernel=KERNELS[0], limit=2))
        return sum(key.startswith("audit/") for key in read)

    short = cost()
    fill(service, 100)
    assert cost() == short


def test_an_entry_counts_before_it_is_indexed(service, monkeypatch):
    def full(keys):
        raise UnavailableError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(service.registry.store, "mark", full)
        fill(service, 2)
        assert numbers(service, kernel=KERNELS[0]) == [6, 5, 3, 1] and not problems(service)
    fill(service, 1)
    assert service.registry.audit.snapshot().tail == [] and numbers(service, kernel=KERNELS[1]) == [
        7,
        4,
        2,
    ]


def test_a_write_that_was_sent_twice_is_one_entry(service, monkeypatch):
    create = service.registry.store.create
    monkeypatch.setattr(service.registry.store, "create", lambda *a: create(*a) and create(*a))
    fill(service, 1)
    assert numbers(service)[0] == 6


@pytest.mark.parametrize("key", [entry_key(3), entry_key(5), CHECKPOINT])
def test_every_changed_byte_is_found(service, key):
    store = service.registry.store
    good = store.get(key).data
    for place in range(0, len(good), 7):
        for bit in (0x01, 0x20):
            store.put(key, good[:place] + bytes([good[place] ^ bit]) + good[place + 1 :])
            assert problems(service), place


@pytest.mark.parametrize("gone", [[1], [3], [5], [4, 5], [1, 2, 3, 4, 5]])
@pytest.mark.parametrize("with_checkpoint", [False, True])
def test_a_removed_entry_is_found(service, gone, with_checkpoint):
    for key in [*map(entry_key, gone), *[CHECKPOINT] * with_checkpoint]:
        service.registry.store.delete(key)
    assert "is missing" in problems(service)


def test_a_cut_stays_visible_when_the_log_goes_on(service):
    service.registry.store.delete(entry_key(5))
    fill(service, 1)
    assert "audit entry 5 is missing" in problems(service)


def test_entries_that_changed_places_are_found(service):
    store = service.registry.store
    second, third = (store.get(entry_key(number)).data for number in (2, 3))
    store.put(entry_key(2), third)
    store.put(entry_key(3), second)
    assert "a copy of another" in problems(service)


def test_the_index_is_checked_and_can_be_made_again(service):
    store = service.registry.store
    store.delete(next(store.list(f"{index.FOLDER}/kernel")).key)
    assert "the index lacks" in problems(service)
    store.delete(CHECKPOINT)
    fill(service, 1)
    assert not problems(service)
    for key in (next(store.list(f"{index.FOLDER}/kernel")).key, CHECKPOINT):
        store.delete(key)
        assert len(service.ask(calls.Verify(repair=True))["repaired"]) == 1 and store.stat(key)


def test_a_repair_leaves_the_log_and_the_tokens_alone(service):
    store = service.registry.store
    store.put(entry_key(2), b"changed")
    store.put("tokens/only", b"damaged")
    store.delete(entry_key(5))
    before = problems(service)
    assert not service.ask(calls.Verify(repair=True))["repaired"] and problems(service) == before
    assert "cut off" in before and "entry 2 is damaged" in before and "checksum" in before


def test_a_damaged_entry_is_not_skipped_when_the_checkpoint_is_gone_too(service):
    service.registry.store.put(entry_key(5), b"changed")
    service.registry.store.delete(CHECKPOINT)
    with pytest.raises(IntegrityError, match="entry 5"):
        numbers(service, kernel=KERNELS[0])


def test_an_entry_that_has_replaced_one_that_was_cut_off_is_found(service):
    service.registry.audit.record("revoke", "ada", {"manifests": KERNELS})
    for key in (entry_key(6), CHECKPOINT):
        service.registry.store.delete(key)
    fill(service, 1)
    assert "audit entry 6 has taken the place" in problems(service)


def test_a_process_reads_entries_under_a_key_that_another_has_just_added(service):
    other = service_of(service.registry.store)
    service.registry.keyring.load()
    other.ask(calls.ChangeKeys())
    fill(other, 1)
    assert numbers(service, kernel=KERNELS[0]) == [7, 5, 3, 1]


def test_verifying_in_pages_misses_nothing(service, monkeypatch):
    whole = sum(service.ask(calls.Verify())["checked"].values())
    monkeypatch.setattr(verifying, "_PAGE_S", 0)
    pages = [service.ask(calls.Verify())]
    while pages[-1]["next"]:
        pages.append(service.ask(calls.Verify(after=pages[-1]["next"])))
    assert sum(sum(page["checked"].values()) for page in pages) == whole == len(pages) - 1
