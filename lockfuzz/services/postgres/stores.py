"""Pauses a SQL statement between its reading and its writing.

A statement reads from a snapshot that it takes when it starts. Each table of a throwaway database has a trigger that
fires after the snapshot is taken and before a store (an INSERT, UPDATE or DELETE). The trigger reports the store to the
relay in a notice that no client sees. It then takes and releases an advisory lock, called the gate, whose key is made
from the backend's PID and the number of the store within its request. To pause the statement, lockfuzz holds that
advisory lock.
"""

import re
from collections.abc import Callable
from functools import partial

from lockfuzz.world.service import OnStore

NOTICE = re.compile(rb"\0Mlockfuzz store (\d+)\0")
INSTALL = r"""
create schema if not exists lockfuzz_saved;

create function lockfuzz_saved.before_a_store() returns trigger language plpgsql
security definer set search_path = pg_catalog set lock_timeout = 0 as $$
declare
    request text := statement_timestamp();
    earlier text := current_setting('lockfuzz.store', true);
    nth int := 1;
begin
    if tg_op = 'UPDATE' and current_query() ~* '\mon\s+conflict\M' then
        return null;  -- An upsert has already fired as an INSERT.
    end if;
    if split_part(earlier, '#', 1) = request then
        nth := split_part(earlier, '#', 2)::int + 1;
    end if;
    perform set_config('lockfuzz.store', request || '#' || nth, false);
    raise info 'lockfuzz store %', nth;
    perform pg_advisory_lock_shared(-pg_backend_pid(), -nth), pg_advisory_unlock_shared(-pg_backend_pid(), -nth);
    return null;
end $$;

create function lockfuzz_saved.add_triggers() returns void language plpgsql set search_path = pg_catalog as $$
declare
    name regclass;
begin
    for name in
        select oid from pg_class where oid >= 16384 and relkind in ('r', 'p') and relpersistence <> 't'
        and relnamespace <> 'lockfuzz_saved'::regnamespace
        and not exists (select from pg_trigger where tgrelid = pg_class.oid and tgname = 'lockfuzz_store')
    loop
        execute format('create trigger lockfuzz_store before insert or update or delete on %s for each statement'
            ' execute function lockfuzz_saved.before_a_store()', name);
    end loop;
end $$;

create function lockfuzz_saved.after_a_new_table() returns event_trigger language plpgsql security definer as $$
begin
    perform lockfuzz_saved.add_triggers();
end $$;

select lockfuzz_saved.add_triggers();
create event trigger lockfuzz_store on ddl_command_end when tag in ('CREATE TABLE', 'CREATE TABLE AS', 'SELECT INTO')
execute function lockfuzz_saved.after_a_new_table()"""


class Gates:
    def __init__(self, run: Callable[[str], None]) -> None:
        self._run = run
        # For each backend, the store before which its gate is closed, or 0 for none, and whom to tell of its stores.
        self._followers: dict[int, tuple[int, OnStore]] = {}

    def clear(self) -> None:
        self._followers.clear()

    def follow(self, backend: int, pause_at: int, on_store: OnStore) -> None:
        unused_pause, _ = self._followers.get(backend, (0, None))
        if unused_pause:
            self._open(backend, unused_pause)
        if pause_at:
            self._run(f"select pg_advisory_lock({-backend}, {-pause_at})")
        self._followers[backend] = pause_at, on_store

    def reach(self, backend: int, nth: int) -> None:
        if backend in self._followers:
            pause_at, on_store = self._followers[backend]
            if nth == pause_at:
                self._followers[backend] = 0, on_store
            on_store(partial(self._open, backend, nth) if nth == pause_at else None)

    def _open(self, backend: int, nth: int) -> None:
        self._run(f"select pg_advisory_unlock({-backend}, {-nth})")
