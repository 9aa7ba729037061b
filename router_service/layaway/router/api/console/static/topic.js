/** A value that listeners follow. A new listener is told the latest at once. */
export function topic() {
  const listeners = [];
  let latest;
  return {
    listen(listener) {
      listeners.push(listener);
      if (latest !== undefined) listener(latest);
    },
    publish(value) {
      latest = value;
      for (const listener of listeners) listener(value);
    },
  };
}
