// node knex.js up|latest|show URL
// `up` applies the next migration, `latest` applies all, and `show` prints the accounts. Status 75 means "locked".
const [command, connection] = process.argv.slice(2);
const knex = require("knex")({ client: "pg", connection, migrations: { directory: `${__dirname}/knex_migrations` } });

(command === "show" ? knex("accounts").then(console.log) : knex.migrate[command]())
  .catch((error) => {
    console.error(error.message);
    process.exitCode = /locked/.test(error.message) ? 75 : 1;
  })
  .finally(() => knex.destroy());
