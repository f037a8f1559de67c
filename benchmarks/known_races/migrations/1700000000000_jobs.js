exports.up = (pgm) => pgm.createTable("jobs", { id: "id" });
