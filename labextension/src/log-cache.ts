/**
 * The browser's copy of one log under one filter: every group, and the few pages of rows that are in view.
 *
 * `seq` is the last record that the groups account for. Each request asks for what follows it, and each group
 * comes whole, so a request that fails or repeats leaves no gap and counts nothing twice.
 */

import { Api, ResponseError } from './api';
import { AuditRecord, Filter, Group, Outline, PAGE } from './api-types';
import { messageOf } from './format';

const KEPT_PAGES = 100;

export class LogCache {
  /** Newest first. */
  groups: Group[] = [];
  /** The latest run of each of the notebook's cells, by Jupyter's cell id. */
  readonly runs = new Map<string, Group>();
  seq = 0;
  /** Whether the end of the log has been reached at least once. */
  loaded = false;
  error: string | null = null;
  /** Whether the log has an undo that has not been taken back. */
  canRedo = false;
  rewound: Outline['rewound'] = null;
  lost: Outline['lost'] = null;

  private readonly byFirst = new Map<number, Group>();
  private readonly pages = new Map<number, AuditRecord[]>();
  private readonly asked = new Map<number, number>();
  private reading = false;
  private closed = false;

  constructor(
    private readonly api: Api,
    readonly id: string,
    readonly filter: Filter,
    private readonly changed: () => void,
  ) {}

  close(): void {
    this.closed = true;
  }

  async catchUp(): Promise<void> {
    if (this.reading) {
      return;
    }
    this.reading = true;
    try {
      for (let more = true; more && !this.closed;) {
        const answer = await this.api.groups(this.id, this.filter, this.seq);
        const cut = answer.seq < this.seq && !answer.more;
        if (cut) {
          this.forget();
        } else {
          this.take(answer.groups, answer.seq);
        }
        more = answer.more || cut;
        this.canRedo = answer.can_redo;
        [this.rewound, this.lost] = [answer.rewound, answer.lost];
        this.loaded ||= !more;
        this.error = null;
        this.changed();
      }
    } catch (error) {
      if (error instanceof ResponseError && error.status === 404) {
        this.forget();
      }
      this.error = messageOf(error);
      this.changed();
    } finally {
      this.reading = false;
    }
  }

  /** Returns the row if its page is cached. */
  row(group: Group, index: number): AuditRecord | undefined {
    return this.pages.get(group.pages[Math.floor(index / PAGE)] ?? 0)?.[index % PAGE];
  }

  /** Fetch the page that holds this row, unless it is cached or has been requested. */
  async fetchPage(group: Group, index: number): Promise<void> {
    const page = Math.floor(index / PAGE);
    const first = group.pages[page];
    if (first === undefined || (this.asked.get(first) ?? 0) > index % PAGE) {
      return;
    }
    const limit = Math.min(PAGE, group.rows - page * PAGE);
    this.asked.set(first, limit);
    try {
      const { rows } = await this.api.rows(this.id, {
        ...this.filter,
        cell: group.cell,
        after: first - 1,
        limit,
      });
      if (rows.length > (this.pages.get(first)?.length ?? 0)) {
        this.pages.set(first, rows);
      }
    } catch {
      this.asked.delete(first); // The next poll shows the error, and the row is then asked for again.
      return;
    }
    for (const oldest of [...this.pages.keys()].slice(0, -KEPT_PAGES)) {
      this.pages.delete(oldest);
      this.asked.delete(oldest);
    }
    this.changed();
  }

  private take(groups: Group[], seq: number): void {
    this.seq = Math.max(this.seq, seq);
    for (const group of groups) {
      this.byFirst.set(group.first, group);
      if (group.cell_id && group.first >= (this.runs.get(group.cell_id)?.first ?? 0)) {
        this.runs.set(group.cell_id, group);
      }
    }
    if (groups.length) {
      this.groups = [...this.byFirst.values()].sort((one, other) => other.first - one.first);
    }
  }

  private forget(): void {
    this.groups = [];
    this.seq = 0;
    this.canRedo = false;
    this.rewound = this.lost = null;
    [this.byFirst, this.runs, this.pages, this.asked].forEach(each => each.clear());
  }
}
