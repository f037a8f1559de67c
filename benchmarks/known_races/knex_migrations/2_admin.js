exports.up = (knex) => knex("accounts").insert({ name: "admin" });
exports.down = () => {};
exports.config = { transaction: false };
