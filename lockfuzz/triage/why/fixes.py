"""Holds the advice that findings can give. The code that establishes a cause chooses the matching advice."""

KEEP_THE_FILE = (
    "never delete or replace the lock file. If you must, do so only while holding the lock, and have each acquire"
    " check, once it has the lock, that the path still names the file that it locked."
)
PROTECT_THE_FILE = "keep other programs from deleting the lock's file, or lock a folder that cannot be deleted."
CREATE_EXCLUSIVELY = "make the check and the creation one step, with O_CREAT | O_EXCL, link or mkdir."
GUARD_THE_REMOVAL = (
    "check and remove the file under a kernel lock (flock) that is also held whenever the file is created."
    " Or use the kernel lock alone."
)
LINK_A_WHOLE_RECORD = "write the record to a temporary file and link that into place, so that it is never seen empty."
RENAME_INTO_PLACE = "write a temporary file in the same folder, and then rename it into place."
RENEW_IN_ONE_STEP = "replace the file in one step, by renaming a new file over it."
HOLD_A_LOCK = "hold a lock, such as flock on a separate file, from before the read until after the write."
UNLOCK_LAST = "finish the write, and flush or close the file, before unlocking."
ONE_TRANSACTION = "read and write in one transaction that starts with BEGIN IMMEDIATE, or in one statement."
ONE_STEP = (
    "make the changes in one step, such as one rename or one transaction. If a kill is no concern, pass"
    " --no-promise crash."
)
FENCE = "give each holder a higher fencing token, and have the store refuse an older one, as fenced-lease does."
TAKE_CONDITIONALLY = (
    "take the lock in one conditional request, and check its answer: SET with NX, an UPDATE with the condition in its"
    " WHERE, or pg_try_advisory_lock."
)
UNIQUE_INDEX = "add a unique index, and insert with an ON CONFLICT clause that takes over only an expired row."
COMPARE_AND_DELETE = "compare the token and delete in one step: in a script, or in the WHERE of one statement."
EXPIRE_AT_ONCE = "set the key and its expiry in one command: SET key token NX PX milliseconds."
REMOVE_ONLY_ONES_OWN = "write a token into the file, and under a kernel lock remove it only if the token is one's own."
CLEAN_UP_ONLY_IF_HELD = "clean up at exit only what this process has acquired."
USE_A_KERNEL_LOCK = "use a kernel lock, such as flock, which ends with its process."
NO_PID_ACROSS_MACHINES = "use a kernel lock on a shared file, which needs no PID or host name."
RECORD_THE_START_TIME = "record the process's start time beside its PID and compare both, or use a kernel lock."
KNOW_A_ZOMBIE = "use a kernel lock, or take the state Z in /proc/PID/stat to mean dead."
ONLY_ESRCH_IS_DEAD = "take only ESRCH to mean that the process is dead."
ONE_CLOCK = "let one clock decide when a lease ends: the server's, or on one host the monotonic clock."
KEEP_RENEWING = "catch the error inside the renewing loop, and try again well before the lease ends."
CLOSE_IN_THE_CHILD = "close the descriptor in the child, with os.register_at_fork."
HOLD_OFF_FORKS = "release under a mutex, and have os.register_at_fork take that mutex before a fork."
STOP_THE_ORPHAN = (
    "make the child process end with its parent, for example by exiting when a pipe from the parent closes."
)
KEEP_IT_FROM_THE_CHILD = "close the descriptor in the child process, or make the child end with its parent."
UNLOCK_IN_OWN_PROCESS = (
    "remember which PID acquired, and have a release in any other process only close its descriptor."
)
NO_RECORD_LOCKS = "use flock or an open file description lock (F_OFD_SETLK), which other descriptors cannot drop."
COUNT_NESTED_HOLDS = "count nested holds and unlock at zero, or refuse a nested acquire."
HOLD_FOR_EACH_THREAD = 'keep the hold for each thread, or declare holder_is = "process" if threads may share it.'
USE_A_MUTEX = "hold one threading.Lock for the whole of each acquire and each release."
LOCK_EXCLUSIVELY = "take an exclusive lock (LOCK_EX or F_WRLCK)."
LET_READERS_SHARE = "let a reader hold a shared lock (LOCK_SH or F_RDLCK)."
TAKE_BOTH_LOCKS = "have the new version take the old lock too, until no old process is left."
RESOLVE_THE_PATH = "resolve the path with os.path.realpath before deriving the lock file's name."
ABSOLUTE_PATH = "make the path absolute once, when the lock object is made."
A_FILE_FOR_EACH = "derive the lock file's name from the resource's whole name."
UNDO_ON_ANY_EXCEPTION = "undo the acquire on every exception: catch BaseException, release, and raise again."
SHIELD_THE_ATTEMPT = "shield the attempt. When cancelled, wait for it to end, and release what it has won."
RELEASE_IN_FINALLY = "release in a finally block, so that it also happens when the with block raises."
FORGET_AFTER_RELEASING = "forget the token or the descriptor only after the release has succeeded."
PASS_THE_ERROR_ON = "let the error reach the caller, or fall back to a lock file that only its own creator removes."
CHECK_THE_LOCK = "have held() check that the lock still has this holder's token, or that its session still answers."
SIGN_AFTER_WINNING = "write the record only after winning the lock."
CLOSE_ON_EVERY_PATH = "close the descriptor on every path that does not keep the lock."
TOLERATE_AN_EMPTY_RECORD = "take a record that cannot be parsed to mean that the holder is unknown."
SYNC_THE_FILE = "fsync the file before the work counts as done."
SYNC_AND_RENAME = "write a new file, fsync it, rename it into place and fsync the folder, as durable-counter does."
AS_NFS_LOCK = "take flock on a regular file that is open for writing and is never deleted, as nfs-lock does."
LET_THE_SERVER_DECIDE = (
    "do not decide by looking for a file. Create it with O_EXCL, or keep a flock on a regular file for the whole hold,"
    " as nfs-lock does."
)
WRITE_UNDER_AN_NFS_LOCK = f"write only under a kernel lock: {AS_NFS_LOCK}"
NO_NOLOCK = "mount without nolock, or make the lock with O_EXCL, link or mkdir, which the server decides."
SAFE_TO_REPEAT = "use O_EXCL, which is safe to repeat. After a failed link, check whether the link count is 2."
