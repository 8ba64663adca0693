/** What the panel shows: which kernel, under which filter, with what open and selected. */

import { Signal } from '@lumino/signaling';

import type { Api, Filter, Group, Log } from './api';
import { Kernel } from './kernel';
import { Layout, Place } from './layout';
import type { Notebook } from './notebook';
import { Trail } from './trail';

/** A group with more rows starts closed, so that it does not bury the others. */
const OPEN_UP_TO = 50;

export class Focus {
  readonly changed = new Signal<this, void>(this);
  notebook: Notebook | null = null;
  /** A log that was chosen from the list. It stays in view while notebooks come and go. */
  picked: { log: Log; kernel: Kernel } | null = null;
  listing = false;
  filter: Filter = {};
  selected: Place | null = null;

  private shown: Kernel | null = null;
  private search: Trail | null = null;
  private readonly toggled = new Map<number, boolean>();
  private laidOut: { groups: Group[]; layout: Layout } | null = null;

  constructor(readonly api: Api) {}

  get kernel(): Kernel | null {
    return this.picked?.kernel ?? this.notebook?.kernel ?? null;
  }

  get filtering(): boolean {
    return this.search !== null;
  }

  get trail(): Trail | null {
    return this.search ?? this.kernel?.trail ?? null;
  }

  get layout(): Layout {
    const groups = this.trail?.groups ?? [];
    if (this.laidOut?.groups !== groups) {
      this.laidOut = { groups, layout: new Layout(groups, group => this.isOpen(group)) };
    }
    return this.laidOut.layout;
  }

  follow(notebook: Notebook | null): void {
    this.notebook?.changed.disconnect(this.update, this);
    this.notebook = notebook;
    notebook?.changed.connect(this.update, this);
    this.update();
  }

  list(listing: boolean): void {
    this.listing = listing;
    this.update();
  }

  pick(log: Log | null): void {
    this.picked?.kernel.changed.disconnect(this.update, this);
    this.picked?.kernel.trail.close();
    this.picked = log && { log, kernel: new Kernel(this.api, log.id) };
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
        ? new Trail(this.api, kernel.id, filter, () => this.update())
        : null;
    void this.search?.catchUp();
    this.toggled.clear();
    this.selected = this.laidOut = null;
    this.changed.emit();
  }

  select(place: Place | null): void {
    this.selected = place && { first: place.first, row: place.row };
    this.changed.emit();
  }

  setOpen(group: Group, open: boolean): void {
    this.toggled.set(group.first, open);
    this.laidOut = null;
    this.changed.emit();
  }

  async refresh(): Promise<void> {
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
