// Logs three messages through npm's client, and prints the counters.
const { Scribe } = require("scribe");

const scribe = new Scribe("127.0.0.1", process.argv[1]);
scribe.open((error) => {
  if (error) throw error;
  for (const message of ["one", "two", "three"]) scribe.send("web", message);
  scribe.client.getCounters((error, counters) => {
    if (error) throw error;
    console.log(JSON.stringify(counters));
    scribe.close();
  });
});
