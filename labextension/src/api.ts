/** The server extension's routes, typed. docs/panel.md describes them. */

import { URLExt } from '@jupyterlab/coreutils';
import { ServerConnection } from '@jupyterlab/services';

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

export type KernelState =
  | { kind: 'running'; status: Status; log_removed?: true }
  | { kind: 'stopped'; reason: string | null; failure?: Failure }
  | { kind: 'remote'; gateway: string; listed_as_sandboxed: boolean }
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

/** The server answered with an error status and a message for the user. */
export class ResponseError extends Error {
  constructor(
    readonly status: number,
    readonly answer: { message: string; conflicts?: Problem[]; total?: number; needs_force?: boolean },
  ) {
    super(answer.message);
  }
}

/** Milliseconds after which a polled request is given up, so that a lost request does not block the next. */
const POLL_TIMEOUT = 45_000;

type Query = Record<string, string | number | boolean | null | undefined>;

export class Api {
  constructor(readonly settings: ServerConnection.ISettings) {}

  kernelState(id: string): Promise<KernelState> {
    return this.poll(['kernels', id]);
  }

  allow(id: string, host: string, always: boolean): Promise<{ saved_in: string | null }> {
    return this.post(['kernels', id, 'allow'], { host, always });
  }

  /** Removes that one rule, and leaves the host's others. */
  revoke(id: string, host: string): Promise<unknown> {
    return this.post(['kernels', id, 'revoke'], { host, exact: true });
  }

  answer(id: string, question: string, choice: string): Promise<{ saved_in: string | null }> {
    return this.post(['kernels', id, 'answer'], { question, choice });
  }

  extend(id: string, setting: TimeLimit, seconds: number): Promise<unknown> {
    return this.post(['kernels', id, 'extend'], { setting, seconds });
  }

  ports(id: string): Promise<PortList> {
    return this.poll(['kernels', id, 'ports']);
  }

  forward(id: string, port: number): Promise<{ url: string }> {
    return this.post(['kernels', id, 'forward'], { port });
  }

  unforward(id: string, port: number): Promise<unknown> {
    return this.post(['kernels', id, 'unforward'], { port });
  }

  stop(id: string): Promise<unknown> {
    return this.post(['kernels', id, 'stop'], {});
  }

  /** The bytes of each part that outlasts the kernel, or null if none does. */
  persisted(id: string): Promise<{ sizes: Record<string, number> | null }> {
    return this.poll(['kernels', id, 'persisted']);
  }

  clearPersisted(id: string): Promise<unknown> {
    return this.post(['kernels', id, 'persisted', 'clear'], {});
  }

  checkpoints(id: string): Promise<Saved> {
    return this.poll(['kernels', id, 'checkpoints']);
  }

  checkpoint(id: string, label: string | null): Promise<unknown> {
    return this.job(id, ['checkpoint'], { label });
  }

  removeCheckpoint(id: string, checkpoint: string): Promise<unknown> {
    return this.job(id, ['checkpoints', 'remove'], { checkpoint });
  }

  rewind(id: string, checkpoint: string, force: boolean): Promise<Rewound> {
    return this.job(id, ['rewind'], { checkpoint, force });
  }

  resume(id: string): Promise<unknown> {
    return this.job(id, ['resume'], {});
  }

  logs(): Promise<{ logs: Log[]; more: boolean }> {
    return this.poll(['logs']);
  }

  groups(id: string, filter: Filter, after: number): Promise<Outline> {
    return this.poll(['logs', id, 'groups'], { ...filter, after });
  }

  rows(id: string, query: Filter & Query): Promise<{ rows: AuditRecord[] }> {
    return this.poll(['logs', id, 'rows'], query);
  }

  record(id: string, seq: number): Promise<AuditRecord> {
    return this.get(['logs', id, 'records', String(seq)]);
  }

  verify(id: string): Promise<Verdict> {
    return this.get(['logs', id, 'verify']);
  }

  async exported(id: string): Promise<Blob> {
    return (await this.request(['logs', id, 'export'], {}, {})).blob();
  }

  changes(id: string, cell: number, only: boolean, offset: number): Promise<Changes> {
    return this.get(['logs', id, 'changes'], { cell, only, offset });
  }

  undo(id: string, target: UndoTarget, force: boolean): Promise<Undone> {
    return this.post(['logs', id, 'undo'], { ...target, force });
  }

  stagedKernels(): Promise<{ kernels: { id: string; changes: number | null }[] }> {
    return this.poll(['staged']);
  }

  staged(id: string, offset: number): Promise<StagedChanges> {
    return this.get(['logs', id, 'staged'], { offset });
  }

  /** An undo to before the `cell` of the answer takes the apply back. */
  apply(
    id: string,
    selection: Selection,
    force: boolean,
  ): Promise<Omit<Undone, 'restored'> & { applied: number; cell: number }> {
    return this.post(['logs', id, 'apply'], { ...selection, force });
  }

  discard(id: string, version: string): Promise<{ discarded: number; warnings: string[] }> {
    return this.post(['logs', id, 'discard'], { version });
  }

  notebookMark(path: string): Promise<{ written: string | null }> {
    return this.poll(['notebooks', 'mark'], { path });
  }

  /** With a `hash`, the server refuses if the file is no longer the version that the person has seen. */
  clearMark(path: string, hash?: string): Promise<unknown> {
    return this.post(['notebooks', 'clear'], { path, hash });
  }

  private async get<T>(path: string[], query: Query = {}, init: RequestInit = {}): Promise<T> {
    return (await this.request(path, query, init)).json();
  }

  private poll<T>(path: string[], query: Query = {}): Promise<T> {
    return this.get(path, query, { signal: AbortSignal.timeout(POLL_TIMEOUT) });
  }

  private post<T>(path: string[], body: object): Promise<T> {
    return this.get(path, {}, { method: 'POST', body: JSON.stringify(body) });
  }

  /** For work that may outlast one request. The server then names a job, whose outcome is asked for. */
  private async job<T>(id: string, path: string[], body: object): Promise<T> {
    let answer = await this.post<T & { job?: string }>(['kernels', id, ...path], body);
    while (answer.job) {
      answer = await this.get(['kernels', id, 'outcome'], { job: answer.job });
    }
    return answer;
  }

  private async request(path: string[], query: Query, init: RequestInit): Promise<Response> {
    const given = Object.entries(query).filter(([, value]) => (value ?? '') !== '');
    const search = new URLSearchParams(given.map(([name, value]) => [name, String(value)])).toString();
    const url = URLExt.join(this.settings.baseUrl, 'jupyter-sandbox/v1', ...path.map(encodeURIComponent));
    let response: Response;
    try {
      response = await ServerConnection.makeRequest(search ? `${url}?${search}` : url, init, this.settings);
    } catch {
      throw new Error('The Jupyter server does not answer.');
    }
    if (response.ok) {
      return response;
    }
    const answer = await response.json().catch(() => null);
    if (typeof answer?.message === 'string') {
      throw new ResponseError(response.status, answer);
    }
    const message =
      response.status === 404
        ? 'The Jupyter server has not loaded jupyter-sandbox. Restart it, and see `jupyter server extension list`.'
        : `The Jupyter server answered with status ${response.status}.`;
    throw new ResponseError(response.status, { message });
  }
}
