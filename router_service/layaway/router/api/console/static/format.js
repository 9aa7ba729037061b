// Figures in words.

const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

export const joined = (...parts) => parts.filter(Boolean).join(" · ");

/** Exact below ten thousand. */
export const count = (value) =>
  value < 10_000 ? Math.round(value).toLocaleString("en") : COMPACT.format(value);

export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

export function seconds(value) {
  if (value < 0.9995) return `${Math.round(value * 1000)} ms`;
  if (value < 59.95) return `${value.toFixed(1)} s`;
  const whole = Math.round(value);
  if (whole < 3600) return `${Math.floor(whole / 60)} min ${whole % 60} s`;
  return `${Math.floor(whole / 3600)} h ${Math.floor(whole / 60) % 60} min`;
}

export function bytes(value) {
  if (value < 2 ** 30) return `${Math.round(value / 2 ** 20)} MiB`;
  return `${(value / 2 ** 30).toFixed(1)} GiB`;
}

/** The time of day, with the date unless it is today. */
export function clock(unixSeconds) {
  const moment = new Date(unixSeconds * 1000);
  const time = moment.toLocaleTimeString([], { hourCycle: "h23" });
  if (moment.toDateString() === new Date().toDateString()) return time;
  return `${moment.toLocaleDateString([], { month: "short", day: "numeric" })} ${time}`;
}
