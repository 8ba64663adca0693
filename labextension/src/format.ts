/** Formats text, sizes and times for display. */

// A browser would obey or hide these: control characters, bidirectional overrides and invisible characters.
const UNSAFE = /[\p{C}\p{Zl}\p{Zp}\p{Default_Ignorable_Code_Point}\u2800]/gu;

/** Gives a value as one line, escaping each unsafe character that is not in `keep`. Guest text needs this. */
export function inert(value: unknown, keep = ''): string {
  const text = typeof value === 'string' ? value : (JSON.stringify(value) ?? '');
  return text.replace(UNSAFE, char => {
    const code = char.codePointAt(0) ?? 0;
    if (keep.includes(char)) {
      return char;
    }
    if (code < 0x100 || (code >= 0xdc80 && code <= 0xdcff)) {
      // The second range stands for the bytes of a file name that is not UTF-8.
      return char === '\n' ? '\\n' : `\\x${(code & 0xff).toString(16).padStart(2, '0')}`;
    }
    return `\\u{${code.toString(16)}}`;
  });
}

export function messageOf(error: unknown): string {
  return inert(error instanceof Error ? error.message : String(error), '\n');
}

export function counted(count: number, one: string, many = `${one}s`): string {
  return `${count.toLocaleString()} ${count === 1 ? one : many}`;
}

export function size(bytes: number): string {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  const value = bytes / 1024 ** power;
  return `${Number(value.toFixed(value < 10 ? 1 : 0))} ${['B', 'KiB', 'MiB', 'GiB', 'TiB'][power]}`;
}

export function duration(seconds: number): string {
  if (seconds < 1) {
    return `${Math.round(seconds * 1000)} ms`;
  }
  if (seconds < 60) {
    return `${seconds < 10 ? Number(seconds.toFixed(1)) : Math.floor(seconds)} s`;
  }
  const [large, small, names] =
    seconds < 3600
      ? [seconds / 60, seconds % 60, ['min', 's']]
      : [seconds / 3600, (seconds / 60) % 60, ['h', 'min']];
  return `${Math.floor(large)} ${names[0]}` + (small >= 1 ? ` ${Math.floor(small)} ${names[1]}` : '');
}

export function timeLeft(seconds: number): string {
  return seconds > 0 ? `${duration(Math.max(1, Math.round(seconds)))} left` : 'None left';
}

export function timeOfDay(time: string): string {
  return new Date(time).toLocaleTimeString(undefined, { hourCycle: 'h23' });
}

export function dateAndTime(time: string): string {
  return new Date(time).toLocaleString(undefined, { dateStyle: 'medium', timeStyle: 'short' });
}

export function baseName(path: string): string {
  return path.slice(path.lastIndexOf('/') + 1) || path;
}

export function isolationName(isolation: string): string {
  const names: Record<string, string> = {
    gvisor: 'gVisor',
    microvm: 'microVM',
    container: 'container (weaker)',
  };
  return Object.hasOwn(names, isolation) ? (names[isolation] as string) : inert(isolation);
}
