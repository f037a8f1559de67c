// Locks the path in the first argument with proper-lockfile, and runs the program in the second while holding the lock.
const { spawn } = require("child_process");
const lockfile = require("proper-lockfile");

const [path, hold] = process.argv.slice(2);
lockfile.lock(path, { realpath: false }).then(
  (release) => spawn(hold, { stdio: "ignore" }).on("exit", () => release().catch(() => {})),
  () => process.exit(1),
);
