exports.up = (knex) => knex.schema.createTable("accounts", (table) => table.string("name"));
exports.down = () => {};
