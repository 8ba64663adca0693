/** The server extension's routes, typed. docs/panel.md describes them. */

import { URLExt } from '@jupyterlab/coreutils';
import { ServerConnection } from '@jupyterlab/services';

import type {
  AuditRecord,
  Changes,
  Filter,
  KernelState,
  Log,
  Outline,
  PortList,
  Problem,
  Rewound,
  Saved,
  Selection,
  StagedChanges,
  TimeLimit,
  UndoTarget,
  Undone,
  Verdict,
} from './api-types';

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
