// This program is a lockfuzz driver, through which lockfuzz tests a lock written in JavaScript.
// Replace the bodies of acquire and release with your own lock. Both may be async.
//
// lockfuzz starts the driver once for each worker, and passes a path in a fresh folder as its argument. lockfuzz then
// writes one call per line to standard input, and the driver answers each call with one line on standard output:
//
//     acquire   Answer "yes" once the lock is held, or "no" if it is busy. The call may also wait for the lock.
//     release   Answer "yes" once the lock is released.
//
// A call that fails answers "error" and a message. Standard output is only for these answers, so print anything else
// with console.error. lockfuzz's docs/drivers.md describes the optional calls, such as "held" and "work".
const { spawnSync } = require("child_process");
const fs = require("fs");
const readline = require("readline");

const path = `${process.argv[2]}.lock`;
let held = null;

const calls = {
  // Returns true once the lock is held, or false if the lock is busy. Node has no flock function, so this example has
  // the flock program lock a file descriptor that the driver keeps open.
  acquire() {
    const file = fs.openSync(path, "a");
    const { status, error } = spawnSync("flock", ["--nonblock", "3"], { stdio: ["ignore", "ignore", "inherit", file] });
    if (status !== 0) fs.closeSync(file);
    else held = file;
    if (status !== 0 && status !== 1) throw error ?? new Error(`flock ended with status ${status}`);
    return status === 0;
  },
  release() {
    fs.closeSync(held);
  },
};

// The first line of output is a JSON object that declares the lock's properties and any optional calls.
// An empty object declares nothing. A lease might print {"lease_seconds": 30, "calls": ["held"]}.
console.log(JSON.stringify({}));
readline.createInterface({ input: process.stdin }).on("line", async (line) => {
  const [name, ...words] = line.split(" ");
  try {
    console.log((await calls[name](...words)) === false ? "no" : "yes");
  } catch (error) {
    console.log(`error ${String(error).split("\n")[0]}`);
  }
});
