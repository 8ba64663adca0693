/** What the server extension's routes take and give. docs/panel.md describes them. */

export interface Status {
  started: number;
  state: 'idle' | 'busy' | 'rewinding' | 'paused';
  isolation: string;
  profile: string;
  project: string | null;
  project_mode: 'rw' | 'staged' | 'ro' | 'none';
  memory: number;
  memory_limit: number | null;
  cpu: number;
  cpu_limit: number | null;
  disk: number;
  disk_limit: number | null;
  time_left: number | null;
  /** Whether so little of the lifetime is left that the person should be told. */
  expiring: boolean;
  task_left: number | null;
  cell_left: number | null;
  allow_hosts: string[];
  unlisted_hosts: 'deny' | 'ask';
  /** Whether its GPUs run on a driver that gVisor is not tested with. */
  unlisted_driver: boolean;
  weaker: string[];
  outputs: string;
  checkpoints: 'auto' | 'manual' | 'off';
  /** Why there can be none, or why the last automatic one was left out. */
  checkpoints_note: string | null;
}

/** Why the kernel's last restart could not start a sandbox. Each attempt has its own `id`. */
export interface Failure {
  id: string;
  message: string;
}

/** `gateway` is the host and port of the gateway that says so. `remote` is a kernel of which it says no more. */
export type KernelState =
  | { kind: 'running'; status: Status; log_removed?: true; gateway?: string }
  | { kind: 'stopped'; reason: string | null; failure?: Failure; gateway?: string }
  | { kind: 'remote'; gateway: string; listed_as_sandboxed: boolean; reason?: string }
  | { kind: 'plain' }
  | { kind: 'unknown' };

/** Every record has these fields. The others depend on its type, and may hold whatever the guest chose. */
export interface AuditRecord {
  seq: number;
  time: string;
  type: string;
  cell: number | null;
  source: string;
  /** In a row that was blocked: the rule that would let it through, if the policy can take one. */
  allow_rule?: string;
  [field: string]: unknown;
}

export type Counts = Partial<
  Record<'files' | 'commands' | 'connections' | 'blocked' | 'limits' | 'withheld', number>
>;

/**
 * The records of one cell, or those between two cells. Its rows are those records without the cell's own
 * start and end. `pages` has the `seq` of the first row of each page.
 */
export interface Group {
  first: number;
  last: number;
  /** The record that has the cell's code. */
  start: number | null;
  cell: number | null;
  time: string;
  title: string;
  cell_id: string | null;
  /** The Adler-32 of the cell's code. */
  checksum: number | null;
  /** Whether an undo has taken back the cell's changes to the project. */
  undone: boolean;
  /** Whether a rewind has taken back its variables too. */
  taken_back: boolean;
  /** If the group's event is about a checkpoint: the last cell that had run when that was taken. */
  after_cell: number | null;
  outcome: string | null;
  duration: number | null;
  counts: Counts;
  rows: number;
  pages: number[];
}
export const PAGE = 100;

export interface Filter {
  type?: string;
  verdict?: 'denied';
  text?: string;
}

export interface Log {
  id: string;
  state: 'live' | 'closed' | 'crashed' | 'damaged';
  started: string | null;
  cells: number;
  isolation: string | null;
  project: string | null;
  notebook: string | null;
  /** The notebook's path in this server's file browser, or null if the server does not serve it. */
  contents_path: string | null;
}

export interface Verdict {
  status: 'intact' | 'crashed' | 'unproven' | 'tampered';
  text: string;
  records: number;
  head: string | null;
  notes: string[];
}

export interface Change {
  path: string;
  kind: 'added' | 'deleted' | 'modified' | 'mode';
  before: Entry | null;
  after: Entry | null;
  moved_from: string | null;
  moved_to: string | null;
  outside: boolean;
  unrestorable: string | null;
  diff: string;
}

export interface Entry {
  kind: 'file' | 'folder' | 'link' | 'special';
  mode: number;
  target: string | null;
}

export interface Changes {
  changes: Change[];
  total: number;
  by_later_cells: number;
  gaps: string[];
  /** Whether staged changes were applied since the cell began, so that an undo takes back only that. */
  applied: boolean;
}

export interface StagedChanges {
  /** Whether the kernel stages its changes at all. */
  staged: boolean;
  changes: Change[];
  total: number;
  /** An apply or a discard that gives this is refused if the changes are no longer the same. */
  version: string;
}

/** The staged changes at or beneath `paths`, or all except those at or beneath `without`. */
export interface Selection {
  paths?: string[];
  without?: string[];
  version: string;
}

export interface Problem {
  path: string;
  reason: string;
}

export interface Undone {
  restored: number;
  left: Problem[];
  left_total: number;
  warnings: string[];
}

export interface Checkpoint {
  id: string;
  /** The last cell that had run, or 0. */
  cell: number;
  label: string | null;
  size: number;
  /** Seconds since the epoch. */
  time: number;
  automatic: boolean;
  /** The first and last of each run of cells that a rewind had taken back by then. */
  taken_back: [number, number][];
}

export interface Saved {
  /** Oldest first. */
  checkpoints: Checkpoint[];
  /** By cell: the checkpoint whose state the kernel had as that cell began. */
  before: Record<number, string>;
  paused: string | null;
}

export interface Rewound extends Undone {
  previous: string | null;
}

export interface Outline {
  groups: Group[];
  seq: number;
  more: boolean;
  can_redo: boolean;
  /** The present sandbox's last rewind. A rewind to `previous` takes it back. */
  rewound: { seq: number; checkpoint: string; previous: string | null } | null;
  /** A sandbox ended unexpectedly and lost its variables. `checkpoint` was its last. */
  lost: { seq: number; reason: string; checkpoint: string } | null;
}

export interface Port {
  port: number;
  /** The guest's word for what listens there, or null if nothing does. */
  command: string | null;
  open: boolean;
  /** Why the policy does not let it be opened. */
  refusal: string | null;
}

export interface PortList {
  ports: Port[];
  /** Why this browser can open none of them. */
  obstacle: string | null;
}

export type TimeLimit = 'cell_timeout' | 'task_timeout' | 'lifetime';
export type UndoTarget = { cell: number } | { redo: true };
