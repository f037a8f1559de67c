// A lockfuzz driver. It reads one call a line, and answers each with one line: yes, no, or error and a text.
// Put your own lock in acquire and release, which may be async. Print anything else with console.error.
const { spawnSync } = require("child_process");
const fs = require("fs");
const readline = require("readline");

const path = `${process.argv[2]}.lock`;
let held = null;

const calls = {
  // It returns false if the lock is busy. Node has no flock, so the flock program locks a descriptor that we keep.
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

// The first line declares what the lock has, as in {"lease_seconds": 30, "calls": ["held"]}.
console.log(JSON.stringify({}));
readline.createInterface({ input: process.stdin }).on("line", async (line) => {
  const [name, ...words] = line.split(" ");
  try {
    console.log((await calls[name](...words)) === false ? "no" : "yes");
  } catch (error) {
    console.log(`error ${String(error).split("\n")[0]}`);
  }
});
