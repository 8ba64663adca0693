/** Keeps open documents and the file browser in step with files that an undo changes behind their backs. */

import type { JupyterFrontEnd } from '@jupyterlab/application';
import { Notification } from '@jupyterlab/apputils';
import { PathExt } from '@jupyterlab/coreutils';
import type { IDocumentWidget } from '@jupyterlab/docregistry';
import type { FileBrowser } from '@jupyterlab/filebrowser';
import { Contents, ServerConnection } from '@jupyterlab/services';
import type { Widget } from '@lumino/widgets';

import { inert } from './format';

const GONE = 'gone';

export function isDocument(widget: Widget): widget is IDocumentWidget {
  return 'context' in widget;
}

/** A text that changes when the file does. It is null if the server cannot say. */
async function versionOf(contents: Contents.IManager, path: string): Promise<string | null> {
  try {
    const model = await contents.get(path, { content: false });
    return `${model.last_modified} ${model.size}`;
  } catch (error) {
    return error instanceof ServerConnection.ResponseError && error.response.status === 404 ? GONE : null;
  }
}

async function followFolder(contents: Contents.IManager, { model }: FileBrowser): Promise<void> {
  let path = model.path;
  while (path && (await versionOf(contents, path)) === GONE) {
    path = PathExt.dirname(path);
  }
  await (path === model.path ? model.refresh() : model.cd(`/${path}`));
}

async function followFile(views: IDocumentWidget[], version: string): Promise<void> {
  const context = views[0]?.context;
  if (context?.model.dirty) {
    const what = version === GONE ? 'is gone from' : 'has changed on';
    Notification.warning(`${inert(context.path)} ${what} disk. Its tab keeps your unsaved edits.`, {
      autoClose: false,
    });
  } else if (version === GONE) {
    views.forEach(view => view.close());
  } else {
    await context?.revert();
  }
}

export async function changingFiles<T>(
  app: JupyterFrontEnd,
  browser: FileBrowser | null,
  work: () => Promise<T>,
): Promise<T> {
  const { contents } = app.serviceManager;
  const documents = [...app.shell.widgets('main')].filter(isDocument);
  const contexts = [...new Set(documents.map(each => each.context))];
  const versions = () => Promise.all(contexts.map(({ path }) => versionOf(contents, path)));
  const before = await versions();
  try {
    return await work();
  } finally {
    // An undo that failed may have gone part of the way.
    const following = (await versions()).map((version, index) => {
      const views = documents.filter(each => each.context === contexts[index] && !each.isDisposed);
      return version && before[index] && version !== before[index] && followFile(views, version);
    });
    await Promise.allSettled([...following, browser && followFolder(contents, browser)]);
  }
}
