"""Defines the triggers that let a SQL statement be paused between its reading and its writing.

A statement reads from a snapshot that it takes when it starts. Each table of a throwaway database has a trigger that
fires after the snapshot is taken and before a store (an INSERT, UPDATE or DELETE). The trigger reports the store to the
relay in a notice that no client sees. It then takes and releases an advisory lock, called the gate, whose key is made
from the backend's PID and the number of the store within its request. To pause the statement, lockfuzz holds that
advisory lock.
"""

import re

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


def set_gate(backend: int, nth: int, *, is_closed: bool) -> str:
    """Returns the SQL that takes or releases the advisory lock which makes a server process wait before a write.

    `backend` is the PID of that process, and `nth` says which INSERT, UPDATE or DELETE of its request is to wait.
    """
    return f"select pg_advisory_{'lock' if is_closed else 'unlock'}({-backend}, {-nth})"
