// Takes a proper-lockfile lock on the first argument, and runs the second while it has it.
const { spawn } = require("child_process");
const lockfile = require("proper-lockfile");

const [path, hold] = process.argv.slice(2);
lockfile.lock(path, { realpath: false }).then(
  (release) => spawn(hold, { stdio: "ignore" }).on("exit", () => release().catch(() => {})),
  () => process.exit(1),
);
