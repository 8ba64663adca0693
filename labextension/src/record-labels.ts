/** Short labels for records and groups. All guest text in them has been escaped with `inert`. */

import type { AuditRecord, Group, Log } from './api-types';
import { placeOf } from './checkpoint-model';
import { baseName, counted, duration, inert, isolationName, size } from './format';

export type Tone = 'plain' | 'quiet' | 'warning' | 'denied';

export interface Line {
  verb: string;
  subject: string;
  note: string;
  tone: Tone;
}

const HEADINGS = new Map([
  ['start', 'Sandbox started'],
  ['end', 'Sandbox ended'],
  ['checkpoint', 'Checkpoint taken'],
  ['pause', 'Sandbox paused'],
  ['resume', 'Sandbox resumed'],
  ['fork', 'Sandbox forked'],
]);

function joinInert(...values: unknown[]): string {
  return values
    .filter(value => (value ?? '') !== '')
    .map(value => inert(value))
    .join(' ');
}

/** Quotes arguments as a shell would need them, so that one argument cannot look like two. */
function command(argv: unknown): string {
  const quoted = (word: string) =>
    /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replace(/'/g, `'\\''`)}'`;
  return Array.isArray(argv) ? argv.map(word => quoted(inert(word))).join(' ') : '';
}

function destination({ host, port }: AuditRecord): string {
  const name = joinInert(host);
  return typeof port === 'number' ? `${name.includes(':') ? `[${name}]` : name}:${port}` : name;
}

function network(record: AuditRecord): Partial<Line> {
  const { op, state, sent, received, error } = record;
  const failed = error && record.verdict !== 'denied';
  const outcome = failed ? ({ note: 'failed', tone: 'warning' } as const) : {};
  if (op === 'request') {
    const subject = joinInert(record.host) + joinInert(record.path);
    return { verb: joinInert(record.method), subject, note: joinInert(record.status), ...outcome };
  }
  const moved = Number(sent ?? 0) + Number(received ?? 0);
  const later = record.verdict === 'allowed' && !failed && (state === 'running' || state === 'closed');
  return {
    verb: later ? (state === 'closed' ? 'close' : 'transfer') : joinInert(op),
    subject: destination(record),
    note: moved ? size(moved) : '',
    tone: later || op === 'lookup' ? 'quiet' : 'plain',
    ...outcome,
  };
}

function sandbox(record: AuditRecord): Partial<Line> {
  const place = placeOf(record.after_cell);
  switch (record.event) {
    case 'start':
      return { subject: isolationName(String(record.isolation)) };
    case 'arguments':
      return { subject: command(record.arguments) };
    case 'checkpoint':
      return {
        subject: [joinInert(record.label ?? (record.automatic ? 'automatic' : '')), place]
          .filter(Boolean)
          .join(', '),
        note: typeof record.size === 'number' ? size(record.size) : '',
        tone: record.automatic ? 'quiet' : 'plain',
      };
    case 'rewind':
      return record.outcome === 'ok'
        ? {
            subject: `to ${place}${record.forced ? ', forced' : ''}`,
            note: record.files ? counted(Number(record.files), 'change') : '',
          }
        : { subject: `to ${place}`, note: 'failed', tone: 'warning' };
    case 'pause':
    case 'resume':
      return { subject: record.after_cell ? place : '' };
    case 'fork':
      return { subject: `from ${joinInert(record.parent).slice(0, 8)}, ${place}` };
    case 'connect':
      return { subject: record.pid ? `process ${joinInert(record.pid)}` : '' };
    default:
      return { subject: joinInert(record.reason) };
  }
}

function describe(record: AuditRecord): Partial<Line> {
  switch (record.type) {
    case 'exec':
      return { verb: 'run', subject: command(record.argv) || joinInert(record.path) };
    case 'file':
      return {
        verb: joinInert(record.op),
        subject: joinInert(record.path, record.to && '→', record.to),
        note: typeof record.bytes === 'number' ? size(record.bytes) : '',
        tone: record.area === 'scratch' ? 'quiet' : 'plain',
      };
    case 'net':
      return network(record);
    case 'limit':
      return {
        verb: 'limit',
        subject: joinInert(record.limit),
        note: joinInert(record.action),
        tone: 'warning',
      };
    case 'output':
      return { verb: 'withheld', subject: joinInert(record.withheld), tone: 'warning' };
    case 'policy':
      return { verb: joinInert(record.action), subject: joinInert(record.host ?? record.detail) };
    case 'sandbox':
      return { verb: joinInert(record.event), ...sandbox(record) };
    case 'cell':
      return {
        verb: joinInert(record.kind ?? record.event),
        subject: joinInert(record.code || record.outcome),
        tone: 'quiet',
      };
    default:
      return {};
  }
}

/** The server's search knows these words too, in `server/search.py`. */
export function lineOf(record: AuditRecord): Line {
  const line: Line = {
    verb: joinInert(record.type),
    subject: '',
    note: '',
    tone: 'plain',
    ...describe(record),
  };
  return record.verdict === 'denied' ? { ...line, note: 'blocked', tone: 'denied' } : line;
}

/** Gives a label for each count above zero, such as "3 files" or "1 blocked". */
export function countLabels({ counts, undone, taken_back }: Group): { text: string; tone: Tone }[] {
  const kinds: [number | undefined, Tone, string, string?][] = [
    undone ? [counts.files, 'quiet', 'file undone', 'files undone'] : [counts.files, 'plain', 'file'],
    [counts.commands, 'plain', 'command'],
    [counts.connections, 'plain', 'connection'],
    [counts.blocked, 'denied', 'blocked', 'blocked'],
    [counts.limits, 'warning', 'limit reached', 'limits reached'],
    [counts.withheld, 'warning', 'output withheld', 'outputs withheld'],
  ];
  const labels = kinds.flatMap(([count, tone, one, many]) =>
    count ? [{ text: counted(count, one, many), tone }] : [],
  );
  return taken_back ? [{ text: 'Taken back', tone: 'warning' }, ...labels] : labels;
}

export function nameOf(log: Log): string {
  return inert(baseName(String(log.notebook ?? log.project ?? log.id)));
}

export function headingOf(group: Group): string {
  if (group.cell !== null) {
    return `Cell ${group.cell}`;
  }
  if (group.title === 'rewind') {
    return group.outcome === 'ok' ? `Rewound to ${placeOf(group.after_cell)}` : 'Rewind failed';
  }
  return HEADINGS.get(group.title) ?? 'Between cells';
}

/** The start of a cell's code, on one line. */
export function titleOf(group: Group): string {
  return inert(group.title.replace(/\s*\n\s*/g, ' ⏎ '));
}

/** Says how a cell ended, or that it has not ended. */
export function outcomeOf(group: Group, running: boolean): string {
  if (group.cell === null) {
    return '';
  }
  if (group.outcome === null) {
    return running ? 'running' : 'unfinished';
  }
  return group.outcome === 'ok' ? duration(group.duration ?? 0) : inert(group.outcome);
}
