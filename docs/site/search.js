// The search reads a leading dash as "without". So a flag is rewritten on its way to the search's
// worker: `--config.KEY` to its key, and any other to the tag that make_site.py gives its row.
// A dotted name needs all its words.
(() => {
  const QUERY = 2, post = Worker.prototype.postMessage;
  const words = (name, prefix) => name.split(".").filter(Boolean).map((word) => prefix + word).join(" ");
  const rewritten = (query) => query
    .replace(/(^|\s)--config\.([\w.]+)\S*/g, (_, space, key) => space + words(key, "+title:"))
    .replace(/(^|\s)(\w+(?:\.\w+)+)(?=\s|$)/g, (_, space, name) => space + words(name, "+"))
    .replace(/(^|\s)--(\w+)\S*/g, "$1tags:_$2^100 tags:_$2");  // A whole name beats a longer one.
  Worker.prototype.postMessage = function (message, ...rest) {
    post.call(this, message?.type === QUERY ? { ...message, data: rewritten(message.data) } : message, ...rest);
  };
})();
