// This lockfuzz driver locks the path in its first argument with proper-lockfile, whose default lease is 10 seconds.
const lockfile = require("proper-lockfile");

const path = process.argv[2];
let release;
const calls = {
  async acquire() {
    try {
      release = await lockfile.lock(path, { realpath: false });
      return true;
    } catch (error) {
      if (error.code === "ELOCKED") return false;
      throw error;
    }
  },
  release: () => release(),
};

console.log(JSON.stringify({ lease_seconds: 10 }));
require("readline").createInterface({ input: process.stdin }).on("line", (name) =>
  calls[name]().then(
    (answer) => console.log(answer === false ? "no" : "yes"),
    (error) => console.log(`error ${error.message}`),
  ),
);
