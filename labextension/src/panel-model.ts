/** The panel's state: the kernel that it shows, the filter, the open groups and the selection. */

import { Signal } from '@lumino/signaling';

import type { Api } from './api';
import type { Filter, Group, Log } from './api-types';
import { KernelModel } from './kernel-model';
import { ListLayout, Position } from './list-layout';
import { LogCache } from './log-cache';
import { LogList } from './log-list';
import { nameOf } from './record-labels';
import type { SessionAdapter } from './session-adapter';

/** A group with more rows starts closed, so that it does not bury the others. */
const OPEN_UP_TO = 50;

export class PanelModel {
  readonly changed = new Signal<this, void>(this);
  /** The notebook or console that the person is working in. */
  session: SessionAdapter | null = null;
  /** Whether they are working in a terminal, which no sandbox holds. */
  inTerminal = false;
  readonly logs: LogList;
  /** The log that was chosen from the list. It stays in view until they turn to another kernel. */
  picked: { log: Log; kernel: KernelModel } | null = null;
  listing = false;
  filter: Filter = {};
  /** With `atTop`, the list scrolls so that the rows below the selection are in view too. */
  selected: (Position & { atTop?: boolean }) | null = null;

  private shown: KernelModel | null = null;
  private search: LogCache | null = null;
  private readonly toggled = new Map<number, boolean>();
  private laidOut: { groups: Group[]; layout: ListLayout } | null = null;

  constructor(readonly api: Api) {
    this.logs = new LogList(api, () => {
      if (this.picked) {
        const { log } = this.picked;
        this.picked.log = this.logs.answer?.logs.find(each => each.id === log.id) ?? log;
      }
      this.changed.emit();
    });
  }

  get kernel(): KernelModel | null {
    return this.picked?.kernel ?? this.session?.kernel ?? null;
  }

  get filtering(): boolean {
    return this.search !== null;
  }

  get cache(): LogCache | null {
    return this.search ?? this.kernel?.cache ?? null;
  }

  get layout(): ListLayout {
    const groups = this.cache?.groups ?? [];
    if (this.laidOut?.groups !== groups) {
      this.laidOut = { groups, layout: new ListLayout(groups, group => this.isOpen(group)) };
    }
    return this.laidOut.layout;
  }

  follow(front: SessionAdapter | 'terminal' | null): void {
    const session = front === 'terminal' ? null : front;
    const { picked } = this;
    // "Go to cell" turns to the notebook of the picked log, which then stays in view.
    const isAnother =
      session !== this.session && session?.panel.sessionContext.path !== picked?.log.contents_path;
    this.session?.changed.disconnect(this.update, this);
    this.session = session;
    this.inTerminal = front === 'terminal';
    session?.changed.connect(this.update, this);
    if (picked && !this.listing && (this.inTerminal || (session && isAnother))) {
      this.pick(null);
    }
    this.update();
  }

  /** Show a session's own log and, if `group` is given, the rows of that group. */
  reveal(session: SessionAdapter, group?: Group): void {
    this.follow(session);
    this.pick(null);
    if (group) {
      this.setFilter({});
      this.setOpen(group, true);
      this.selected = { first: group.first, row: -1, atTop: true };
    }
  }

  list(listing: boolean): void {
    this.listing = listing;
    if (listing) {
      void this.logs.refresh(true);
    }
    this.update();
  }

  pick(log: Log | null): void {
    this.picked?.kernel.changed.disconnect(this.update, this);
    this.picked?.kernel.cache.close();
    const name = (first: Log) => nameOf(this.picked?.log.id === first.id ? this.picked.log : first);
    this.picked = log && { log, kernel: new KernelModel(this.api, log.id, () => name(log)) };
    this.picked?.kernel.changed.connect(this.update, this);
    this.list(false);
    void this.refresh();
  }

  setFilter(filter: Filter): void {
    const { kernel } = this;
    this.filter = filter;
    this.search?.close();
    this.search =
      kernel && Object.values(filter).some(Boolean)
        ? new LogCache(this.api, kernel.id, filter, () => this.update())
        : null;
    void this.search?.catchUp();
    this.toggled.clear();
    this.selected = this.laidOut = null;
    this.changed.emit();
  }

  select(position: Position | null): void {
    this.selected = position && { first: position.first, row: position.row };
    this.changed.emit();
  }

  setOpen(group: Group, open: boolean): void {
    this.toggled.set(group.first, open);
    this.laidOut = null;
    this.changed.emit();
  }

  async refresh(): Promise<void> {
    if (this.listing || this.picked) {
      void this.logs.refresh(); // A picked log's notebook may be renamed.
    }
    if (this.listing) {
      return;
    }
    // While answers are slower than the poll, the refresh below repeats and does not return.
    this.kernel?.verifyIfDue();
    await Promise.all([this.kernel?.refresh(), this.search?.catchUp()]);
    this.kernel?.verifyIfDue();
  }

  private isOpen(group: Group): boolean {
    const notable = group.cell !== null || Boolean(group.counts.blocked || group.counts.limits);
    return this.toggled.get(group.first) ?? (this.filtering || (notable && group.rows <= OPEN_UP_TO));
  }

  private update(): void {
    if (this.shown !== this.kernel) {
      this.shown = this.kernel;
      this.setFilter({});
    }
    this.changed.emit();
  }
}
